#![no_main]
stowmem_fuzz::target!(STACKED);
