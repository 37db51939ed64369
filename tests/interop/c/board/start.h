#include <stdint.h>

void print(uint32_t number);
