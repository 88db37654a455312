//! The compute shader in `mix.comp`, and how it is queued on a stream.

use stowmem::vulkan::Vulkan;
use stowmem::vulkan::ash::{util::read_spv, vk};
use stowmem::{Stream, View, ViewMut};

const COMPUTE: vk::ShaderStageFlags = vk::ShaderStageFlags::COMPUTE;
const BYTES_PER_GROUP: u64 = 128 * 4;

/// `target[i] = target[i] * 31 + source[i]`, on words.
pub struct Mix {
    vulkan: Vulkan,
    layout: vk::PipelineLayout,
    pipeline: vk::Pipeline,
}

impl Mix {
    pub fn new(vulkan: &Vulkan) -> crate::Result<Self> {
        if !vulkan.handles().has_device_addresses {
            return Err("this example needs a device with bufferDeviceAddress".into());
        }
        let device = &vulkan.handles().device;
        let code = read_spv(&mut std::io::Cursor::new(include_bytes!("mix.spv")))?;
        let arguments = [vk::PushConstantRange::default()
            .stage_flags(COMPUTE)
            .size(16)];
        // SAFETY: the shader is valid, and takes these arguments.
        unsafe {
            let info = vk::PipelineLayoutCreateInfo::default().push_constant_ranges(&arguments);
            let layout = device.create_pipeline_layout(&info, None)?;
            let module = device
                .create_shader_module(&vk::ShaderModuleCreateInfo::default().code(&code), None)?;
            let stage = vk::PipelineShaderStageCreateInfo::default()
                .stage(COMPUTE)
                .module(module)
                .name(c"main");
            let info = vk::ComputePipelineCreateInfo::default()
                .stage(stage)
                .layout(layout);
            let pipelines =
                device.create_compute_pipelines(vk::PipelineCache::null(), &[info], None);
            device.destroy_shader_module(module, None);
            let pipeline = pipelines.map_err(|(_, error)| error)?[0];
            Ok(Self {
                vulkan: vulkan.clone(),
                layout,
                pipeline,
            })
        }
    }

    /// Queues the shader over two ranges of one length, in whole groups.
    pub fn launch(
        &self,
        stream: &Stream,
        target: ViewMut<'_>,
        source: View<'_>,
    ) -> crate::Result<()> {
        assert!(target.len() == source.len() && target.len().is_multiple_of(BYTES_PER_GROUP));
        let groups = u32::try_from(target.len() / BYTES_PER_GROUP)?;
        let mut arguments = Vec::new();
        // These order the shader after other streams' work, and keep the memory until it has run.
        for address in [stream.writes(target)?, stream.reads(source)?] {
            let pointer = self.vulkan.locate(address)?.device_address;
            arguments.extend(pointer.ok_or("no device address")?.to_ne_bytes());
        }
        let device = &self.vulkan.handles().device;
        // SAFETY: the shader stays within the two ranges, and our drop waits for it.
        unsafe {
            Ok(self.vulkan.record(stream.raw(), |commands| {
                device.cmd_bind_pipeline(commands, vk::PipelineBindPoint::COMPUTE, self.pipeline);
                device.cmd_push_constants(commands, self.layout, COMPUTE, 0, &arguments);
                device.cmd_dispatch(commands, groups, 1, 1);
            })?)
        }
    }
}

impl Drop for Mix {
    fn drop(&mut self) {
        let streams = stowmem::Backend::streams(&self.vulkan);
        if streams.is_some_and(|streams| streams.sync_device().is_ok()) {
            let device = &self.vulkan.handles().device;
            // SAFETY: no work uses them any more.
            unsafe {
                device.destroy_pipeline(self.pipeline, None);
                device.destroy_pipeline_layout(self.layout, None);
            }
        }
    }
}
