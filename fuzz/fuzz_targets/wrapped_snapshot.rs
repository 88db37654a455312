#![no_main]
stowmem_fuzz::target!(WRAPPED_SNAPSHOT);
