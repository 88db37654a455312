#![no_main]
stowmem_fuzz::target!(RMM_LOG);
