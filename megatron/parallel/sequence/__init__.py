"""Which tokens of a sequence a rank holds, and how it attends over all of them."""
