/* Flash at 0 and RAM at 0x20000000, as on both of QEMU's boards. The smaller has 16 KB of RAM. */
MEMORY {
  FLASH (rx) : ORIGIN = 0, LENGTH = 4M
  RAM (rw) : ORIGIN = 0x20000000, LENGTH = 16K
}

SECTIONS {
  .text : { KEEP(*(.vectors)) *(.text*) *(.rodata*) } > FLASH
  .ARM.exidx : { *(.ARM.exidx*) } > FLASH
  .data : ALIGN(4) { data_start = .; *(.data*) . = ALIGN(4); data_end = .; } > RAM AT > FLASH
  .bss : { *(.bss*) . = ALIGN(4); bss_end = .; } > RAM
  data_source = LOADADDR(.data);
  stack_top = ORIGIN(RAM) + LENGTH(RAM);
}
