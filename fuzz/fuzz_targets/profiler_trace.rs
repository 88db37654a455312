#![no_main]
stowmem_fuzz::target!(PROFILER_TRACE);
