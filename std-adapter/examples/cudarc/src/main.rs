//! A kernel on one stream, and cuBLAS on another, on stowmem's memory. It needs a GPU, NVRTC and cuBLAS.

use cudarc::cublas::{Asum, AsumConfig, CudaBlas};
use cudarc::driver::{CudaContext, LaunchConfig, PushKernelArg};
use stowmem::{GIB, cudarc::Pool};

const KERNEL: &str = r#"
extern "C" __global__ void square(float *out, const float *in, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) out[i] = in[i] * in[i];
}"#;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    // With no driver this is an error, where cudarc would panic.
    stowmem::cuda::Cuda::device_count()?;
    let context = CudaContext::new(0)?;
    let (first, second) = (context.new_stream()?, context.new_stream()?);
    let module = context.load_module(cudarc::nvrtc::compile_ptx(KERNEL)?)?;
    let square = module.load_function("square")?;

    let pool = Pool::with_settings(&context, |device| device.limit(GIB))?;
    let mut values = pool.alloc_zeros::<f32>(&first, 4)?;
    let mut squares = pool.alloc_zeros::<f32>(&first, 4)?;
    first.memcpy_htod(&[1.0, 2.0, 3.0, 4.0], &mut values)?;

    let (to, from) = (squares.writes(&first)?, values.reads(&first)?);
    let mut launch = first.launch_builder(&square);
    launch.arg(&to).arg(&from).arg(&4);
    // SAFETY: the arguments are the kernel's, and it stays within four values.
    unsafe { launch.launch(LaunchConfig::for_num_elems(4)) }?;
    drop(values); // not reused until the kernel has ended

    // The second stream is made to wait for the kernel.
    let mut sum = 0.0_f32;
    // SAFETY: there are four values.
    unsafe { CudaBlas::new(second)?.asum(AsumConfig { n: 4, incx: 1 }, &squares, &mut sum) }?;
    assert_eq!(sum, 30.0);
    println!("1 + 4 + 9 + 16 = {sum}");
    Ok(())
}
