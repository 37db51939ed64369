// Wine 8's cbrtf gives NaN for the largest numbers, where Microsoft's is right.
#include <math.h>

#define cbrtf(x) ((float)cbrt(x))
