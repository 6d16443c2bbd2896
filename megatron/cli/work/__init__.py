"""What the commands do once their flags have parsed. Unlike the commands' own modules, these import torch."""
