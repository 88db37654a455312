#![no_main]
stowmem_fuzz::target!(SWAP);
