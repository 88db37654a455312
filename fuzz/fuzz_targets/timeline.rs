#![no_main]
stowmem_fuzz::target!(TIMELINE);
