/* Both boards have at least this much. The keys lie apart from the code, so that an update leaves them. */
MEMORY
{
    CODE (rx) : ORIGIN = 0x00000000, LENGTH = 240K
    STORE (r) : ORIGIN = 0x0003C000, LENGTH = 8K
    STARTS (r) : ORIGIN = 0x0003E000, LENGTH = 2K
    RAM (rw) : ORIGIN = 0x20000000, LENGTH = 16K
}

ENTRY(reset)
store_start = ORIGIN(STORE);
starts_start = ORIGIN(STARTS);
stack_top = ORIGIN(RAM) + LENGTH(RAM);

SECTIONS
{
    .text : { KEEP(*(.vectors)) *(.text* .rodata*) . = ALIGN(4); } > CODE
    .data : { data_start = .; *(.data*) . = ALIGN(4); data_end = .; } > RAM AT > CODE
    .bss : { bss_start = .; *(.bss* COMMON) . = ALIGN(4); bss_end = .; } > RAM
    data_source = LOADADDR(.data);
}
