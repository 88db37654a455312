//! stowmem as a pool of wgpu's buffers, under a limit. wgpu won't let one dispatch read and
//! write two parts of one buffer, so each block has a region to itself, which is reused whole.
//!
//! It works out a row of Pascal's triangle, with a new and longer buffer for each row on the way.

mod backend;

use backend::WgpuBuffers;
use pollster::block_on;
use std::sync::Arc;
use stowmem::{Device, KIB};

const ROWS: u64 = 500;
const WORD: u64 = 4;
const LIMIT_BYTES: u64 = 8 * KIB;

const NEXT_ROW: &str = "
@group(0) @binding(0) var<storage, read> above: array<u32>;
@group(0) @binding(1) var<storage, read_write> row: array<u32>;

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3u) {
    if id.x == 0 || id.x == arrayLength(&above) {
        row[id.x] = 1;
    } else if id.x < arrayLength(&above) {
        row[id.x] = above[id.x - 1] + above[id.x];
    }
}";

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let adapter = block_on(wgpu::Instance::default().request_adapter(&Default::default()))?;
    let (gpu, queue) = block_on(adapter.request_device(&Default::default()))?;
    let pipeline = gpu.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
        label: None,
        layout: None,
        module: &gpu.create_shader_module(wgpu::ShaderModuleDescriptor {
            label: None,
            source: wgpu::ShaderSource::Wgsl(NEXT_ROW.into()),
        }),
        entry_point: None,
        compilation_options: Default::default(),
        cache: None,
    });

    let buffers = Arc::new(WgpuBuffers::new(&gpu));
    let device = Device::builder(buffers.clone())
        .own_regions(true)
        .limit(LIMIT_BYTES)
        .build()?;
    let stream = device.default_stream();

    let (mut above, mut expected) = (stream.alloc(WORD)?, vec![1u32]);
    queue.write_buffer(&buffers.handle(&above), 0, &1u32.to_le_bytes());
    for len in 2..=ROWS {
        let row = stream.alloc(len * WORD)?;
        let handles = [&above, &row].map(|it| (buffers.handle(it), it.len()));
        let entries = [0, 1].map(|index| wgpu::BindGroupEntry {
            binding: index as u32,
            resource: wgpu::BindingResource::Buffer(wgpu::BufferBinding {
                buffer: &handles[index].0,
                offset: 0,
                size: wgpu::BufferSize::new(handles[index].1),
            }),
        });
        let bindings = gpu.create_bind_group(&wgpu::BindGroupDescriptor {
            label: None,
            layout: &pipeline.get_bind_group_layout(0),
            entries: &entries,
        });
        let mut commands = gpu.create_command_encoder(&Default::default());
        let mut pass = commands.begin_compute_pass(&Default::default());
        pass.set_pipeline(&pipeline);
        pass.set_bind_group(0, &bindings, &[]);
        pass.dispatch_workgroups(len.div_ceil(64) as u32, 1, 1);
        drop(pass);
        queue.submit([commands.finish()]);
        above = row;

        let sums = expected.windows(2).map(|it| it[0].wrapping_add(it[1]));
        expected = [1].into_iter().chain(sums).chain([1]).collect();
    }

    let (sender, receiver) = std::sync::mpsc::channel();
    let last = buffers.handle(&above);
    wgpu::util::DownloadBuffer::read_buffer(&gpu, &queue, &last.slice(..above.len()), move |it| {
        let _ = sender.send(it.map(|bytes| bytes.to_vec()));
    });
    gpu.poll(wgpu::PollType::wait_indefinitely())?;
    let expected = expected.iter().flat_map(|word| word.to_le_bytes());
    assert!(receiver.recv()??.into_iter().eq(expected), "a wrong row");

    let (created, held) = (buffers.created(), device.stats().peak_held_bytes);
    assert!(created < ROWS as usize / 10 && held <= LIMIT_BYTES);
    println!(
        "{}: {ROWS} rows match the CPU's, in {created} of wgpu's buffers and at most {held} bytes.",
        adapter.get_info().name
    );
    Ok(())
}
