//! Runs a test on a Vulkan device under the validation layers, synchronization checks included.
//! Any warning or error of theirs fails it, and so does an object that is left over.
//!
//! Without a device or the layers, the test says that it was skipped, or fails if
//! `STOWMEM_REQUIRE_VULKAN` is set. `lavapipe.sh` installs both.

use ash::vk;
use std::ffi::{CStr, c_void};
use std::io::Write;
use std::sync::Mutex;
use stowmem_vulkan::{Handles, Vulkan, VulkanBuilder};

type Messages = Mutex<Vec<String>>;

/// Runs `test` on a backend with or without pages, of 256 MiB.
pub fn run(pages: bool, test: impl FnOnce(Vulkan)) {
    on_device(|rig| {
        if pages && !rig.handles.has_sparse_buffers {
            return skip("the device has no sparse buffers");
        }
        test(rig.join(Vulkan::builder().capacity(256 << 20).pages(pages)));
    });
}

/// Runs `test`, which drops all its backends before it ends.
pub fn on_device(test: impl FnOnce(&mut Rig)) {
    match Rig::new() {
        Ok(mut rig) => {
            test(&mut rig);
            assert_eq!(rig.finish(), [""; 0], "the validation layers objected");
        }
        Err(why) => skip(&why),
    }
}

fn skip(why: &str) {
    assert!(
        std::env::var_os("STOWMEM_REQUIRE_VULKAN").is_none(),
        "{why}"
    );
    let test = std::thread::current();
    // Straight to the terminal, since the harness hides what a passing test prints.
    let line = format!("SKIPPED {}: {why}\n", test.name().unwrap_or("a test"));
    std::io::stderr().write_all(line.as_bytes()).unwrap();
}

/// An instance and a device, as a user of the backend would make them.
pub struct Rig {
    /// What backends join. A test may put functions of its own in these.
    pub handles: Handles,
    loader: ash::Entry,
    messenger: vk::DebugUtilsMessengerEXT,
    /// Leaked, since a test that fails leaves its instance alive.
    messages: &'static Messages,
}

unsafe extern "system" fn hear(
    _: vk::DebugUtilsMessageSeverityFlagsEXT,
    _: vk::DebugUtilsMessageTypeFlagsEXT,
    data: *const vk::DebugUtilsMessengerCallbackDataEXT<'_>,
    messages: *mut c_void,
) -> vk::Bool32 {
    // SAFETY: the layer gives a message, and the list that it was given.
    let (text, messages) = unsafe {
        (
            CStr::from_ptr((*data).p_message),
            &*messages.cast::<Messages>(),
        )
    };
    messages.lock().unwrap().push(text.to_string_lossy().into());
    vk::FALSE
}

impl Rig {
    fn new() -> Result<Self, String> {
        use vk::{
            DebugUtilsMessageSeverityFlagsEXT as Severity, DebugUtilsMessageTypeFlagsEXT as Kind,
        };
        let messages: &Messages = Box::leak(Box::default());
        let listener = vk::DebugUtilsMessengerCreateInfoEXT::default()
            .message_severity(Severity::WARNING | Severity::ERROR)
            .message_type(Kind::VALIDATION | Kind::PERFORMANCE)
            .pfn_user_callback(Some(hear))
            .user_data(std::ptr::from_ref(messages).cast_mut().cast());
        let checks = [vk::ValidationFeatureEnableEXT::SYNCHRONIZATION_VALIDATION];
        let mut checks = vk::ValidationFeaturesEXT::default().enabled_validation_features(&checks);
        let application = vk::ApplicationInfo::default().api_version(vk::API_VERSION_1_2);
        let layers = [c"VK_LAYER_KHRONOS_validation".as_ptr()];
        let extensions = [ash::ext::debug_utils::NAME.as_ptr()];
        let info = vk::InstanceCreateInfo::default()
            .application_info(&application)
            .enabled_layer_names(&layers)
            .enabled_extension_names(&extensions)
            .push_next(&mut checks);
        // SAFETY: the loader is trusted, and outlives all that is made from it.
        unsafe {
            let loader = ash::Entry::load().map_err(|_| "no Vulkan loader")?;
            let instance = (loader.create_instance(&info, None))
                .map_err(|code| format!("no Vulkan driver with the validation layers: {code}"))?;
            let messenger = ash::ext::debug_utils::Instance::new(&loader, &instance)
                .create_debug_utils_messenger(&listener, None)
                .unwrap();
            let handles = first_device(&instance).ok_or("no Vulkan 1.2 device")?;
            Ok(Self {
                handles,
                loader,
                messenger,
                messages,
            })
        }
    }

    /// A backend on the device.
    pub fn join(&self, settings: VulkanBuilder) -> Vulkan {
        // SAFETY: the device is made as that asks, and outlives the test.
        unsafe { settings.join(self.handles.clone(), ()) }.unwrap()
    }

    /// Takes what the layers have said so far, which then fails nothing.
    pub fn take_messages(&self) -> Vec<String> {
        std::mem::take(&mut self.messages.lock().unwrap())
    }

    fn finish(self) -> Vec<String> {
        let Handles {
            instance, device, ..
        } = &self.handles;
        // SAFETY: the test has dropped its backends, and the layers say so if it has not.
        unsafe {
            device.destroy_device(None);
            ash::ext::debug_utils::Instance::new(&self.loader, instance)
                .destroy_debug_utils_messenger(self.messenger, None);
            instance.destroy_instance(None);
        }
        self.take_messages()
    }
}

/// # Safety
/// The instance is live, and of Vulkan 1.2.
unsafe fn first_device(instance: &ash::Instance) -> Option<Handles> {
    // SAFETY: it asks only for what the device offers.
    unsafe {
        let physical = *instance.enumerate_physical_devices().ok()?.first()?;
        if instance
            .get_physical_device_properties(physical)
            .api_version
            < vk::API_VERSION_1_2
        {
            return None;
        }
        let families = instance.get_physical_device_queue_family_properties(physical);
        let computes = |(_, it): &(u32, vk::QueueFamilyProperties)| {
            it.queue_flags.contains(vk::QueueFlags::COMPUTE)
        };
        let (family, properties) = (0..).zip(families).find(computes)?;
        let mut newer = vk::PhysicalDeviceVulkan12Features::default();
        let mut offered = vk::PhysicalDeviceFeatures2::default().push_next(&mut newer);
        instance.get_physical_device_features2(physical, &mut offered);
        let sparse = offered.features.sparse_residency_buffer == vk::TRUE
            && properties
                .queue_flags
                .contains(vk::QueueFlags::SPARSE_BINDING);
        let addresses = newer.buffer_device_address == vk::TRUE;

        let priorities = vec![1.0; properties.queue_count.min(2) as usize];
        let queues = [vk::DeviceQueueCreateInfo::default()
            .queue_family_index(family)
            .queue_priorities(&priorities)];
        let features = vk::PhysicalDeviceFeatures::default()
            .sparse_binding(sparse)
            .sparse_residency_buffer(sparse);
        let mut newer = vk::PhysicalDeviceVulkan12Features::default()
            .timeline_semaphore(true)
            .buffer_device_address(addresses);
        let info = vk::DeviceCreateInfo::default()
            .queue_create_infos(&queues)
            .enabled_features(&features)
            .push_next(&mut newer);
        let device = instance.create_device(physical, &info, None).ok()?;
        let queues = Vec::from_iter(
            (0..priorities.len() as u32).map(|index| device.get_device_queue(family, index)),
        );
        let mut handles = Handles::new(instance, physical, &device, family, &queues);
        (handles.has_sparse_buffers, handles.has_device_addresses) = (sparse, addresses);
        Some(handles)
    }
}
