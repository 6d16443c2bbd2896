// The kernels of a decoding step.
#include "attention.h"
#include "linear.h"
