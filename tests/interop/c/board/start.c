/* The least that a Cortex-M needs to reach main, with output and exit through the debugger's semihosting. */
#include "start.h"

extern uint32_t data_source, data_start, data_end, bss_end, stack_top;
int main(void);

static void to_host(uint32_t operation, const void* argument) {
  register uint32_t r0 __asm__("r0") = operation;
  register const void* r1 __asm__("r1") = argument;
  __asm__ volatile("bkpt 0xab" : "+r"(r0) : "r"(r1) : "memory");
}

void print(uint32_t number) {
  char text[12] = "          \n";
  int place = 10;
  do text[--place] = (char)('0' + number % 10);
  while (number /= 10);
  to_host(0x04, text);
}

static void leave(int failed) { to_host(0x18, (const void*)(failed ? 0x20023 : 0x20026)); }

static void on_fault(void) { leave(1); }

static void on_reset(void) {
#ifdef __ARM_FP
  *(volatile uint32_t*)0xE000ED88 |= 0xFu << 20;
  __asm__ volatile("dsb; isb");
#endif
  const uint32_t* source = &data_source;
  for (volatile uint32_t* word = &data_start; word < &bss_end; ++word) *word = word < &data_end ? *source++ : 0;
  leave(main());
}

__attribute__((section(".vectors"), used)) static const struct {
  uint32_t* stack;
  void (*handlers[3])(void);
} vectors = {&stack_top, {on_reset, on_fault, on_fault}};
