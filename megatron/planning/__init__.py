"""`plan`: which layouts fit a job into its devices, and how long a step takes in each."""
