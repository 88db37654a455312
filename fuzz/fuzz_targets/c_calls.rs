#![no_main]
stowmem_fuzz::target!(C_CALLS);
