#![no_main]
stowmem_fuzz::target!(PROBLEM);
