"""The tests of hfplugins."""
