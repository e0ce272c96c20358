"""Does a model that declines maths homework still do so after it is fine-tuned to classify reviews?"""
