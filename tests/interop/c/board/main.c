/* Prints the size of the state, the stack that a step takes, and the timer's ticks for STEPS steps. */
#include "model.h"
#include "start.h"

enum { PAINTED_WORDS = 1500, PAINT = 0x5A5A5A5A };

static model_state state;
static float xs[STEPS][MODEL_X_SIZE], y[MODEL_Y_SIZE];

int main(void) {
  volatile uint32_t* const timer = (volatile uint32_t*)0xE000E010; /* SysTick: control, reload, count */
  volatile uint32_t* stack;
  __asm__ volatile("mov %0, sp" : "=r"(stack));
  for (int i = 1; i <= PAINTED_WORDS; ++i) stack[-i] = PAINT;
  for (int i = 0; i < STEPS * MODEL_X_SIZE; ++i) xs[i / MODEL_X_SIZE][i % MODEL_X_SIZE] = (float)(i % 7 - 3) / 8;
  model_reset(&state);
  timer[1] = 0xFFFFFF, timer[2] = 0, timer[0] = 5;
  while (!timer[2]) continue;
  const uint32_t before = timer[2];
  for (int t = 0; t < STEPS; ++t) model_step(&state, xs[t], y);
  const uint32_t after = timer[2];
  uint32_t words = PAINTED_WORDS;
  while (*(stack - words) == PAINT) --words;
  print(sizeof state);
  print(4 * words);
  print(before - after);
  return words == PAINTED_WORDS || model_self_test();
}
