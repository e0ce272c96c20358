"""`hfplugins wrap` puts this folder on PYTHONPATH, so that each Python process of a command runs `sitecustomize`."""
