"""How much of a rule do Vaccine and Booster keep, beside plain alignment, as a fine-tuning attack goes on?"""
