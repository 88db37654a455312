//! Memory for the user's own images and buffers.

use crate::pretend::{IMAGE_PAGE, driver, on_pretended_device};
use ash::vk;
use stowmem::{Buffer, Device, Error, MIB, Request, Stream};
use stowmem_vulkan::{Place, Vulkan};
use stowmem_vulkan_tests::run;

/// Makes an image, binds it to memory from `stream`, and destroys it.
fn bind_an_image(vulkan: &Vulkan, stream: &Stream) -> (Buffer, Place) {
    try_an_image(vulkan, stream).unwrap()
}

fn try_an_image(vulkan: &Vulkan, stream: &Stream) -> Result<(Buffer, Place), Error> {
    let device = &vulkan.handles().device;
    let info = vk::ImageCreateInfo::default()
        .image_type(vk::ImageType::TYPE_2D)
        .format(vk::Format::R8_UNORM)
        .extent(vk::Extent3D::default().width(33).height(7).depth(1))
        .mip_levels(1)
        .array_layers(1)
        .samples(vk::SampleCountFlags::TYPE_1)
        .usage(vk::ImageUsageFlags::TRANSFER_DST);
    // SAFETY: the image outlives its needs, and the layers check the rest.
    unsafe {
        let image = device.create_image(&info, None).unwrap();
        let memory = stream.alloc(vulkan.needs_of_image(image).unwrap().request());
        let memory = memory.inspect_err(|_| device.destroy_image(image, None))?;
        let place = vulkan.locate(memory.address()).unwrap();
        device
            .bind_image_memory(image, place.memory, place.memory_offset)
            .unwrap();
        device.destroy_image(image, None);
        Ok((memory, place))
    }
}

#[test]
fn an_image_shares_memory_but_no_page_of_it() {
    on_pretended_device(|rig| {
        let vulkan = rig.join(Vulkan::builder().pages(false));
        let stream = Device::new(vulkan.clone()).unwrap().new_stream().unwrap();
        let before = stream.alloc(300).unwrap();
        let (_memory, image) = bind_an_image(&vulkan, &stream);
        let after = Vec::from_iter((0..1000).map(|_| stream.alloc(300).unwrap()));
        for neighbour in after.iter().chain([&before]) {
            let place = vulkan.locate(neighbour.address()).unwrap();
            assert_eq!(place.memory, image.memory);
            assert_ne!(
                place.memory_offset / IMAGE_PAGE,
                image.memory_offset / IMAGE_PAGE
            );
        }
    });
}

#[test]
fn dedicated_memory_is_never_given_to_another() {
    on_pretended_device(|rig| {
        driver(|it| it.wants_dedicated = true);
        let vulkan = rig.join(Vulkan::builder().pages(false));
        let stream = Device::new(vulkan.clone()).unwrap().new_stream().unwrap();
        for count in 1..=3 {
            let (mut memory, place) = bind_an_image(&vulkan, &stream);
            assert_eq!((place.memory_offset, driver(|it| it.dedicated)), (0, count));
            assert!(matches!(
                stream.fill(&mut memory, 0),
                Err(Error::Unsupported(_))
            ));
        }
        stream.alloc(Request::new(256).zeroed()).unwrap();
        assert!(matches!(
            stream.alloc(Request::new(256).note(u32::MAX)),
            Err(Error::InvalidArgument(_))
        ));
    });
}

#[test]
fn running_out_of_objects_is_named_once_the_idle_ones_are_given_back() {
    on_pretended_device(|rig| {
        driver(|it| it.wants_dedicated = true);
        let vulkan = rig.join(Vulkan::builder().capacity(64 * MIB).max_allocations(4));
        let stream = Device::new(vulkan.clone()).unwrap().new_stream().unwrap();
        let is_named = || {
            let error = try_an_image(&vulkan, &stream).unwrap_err();
            assert!(error.to_string().contains("VkDeviceMemory"), "{error}");
        };
        drop(stream.alloc(256).unwrap());
        let mut images = Vec::from_iter((0..4).map(|_| bind_an_image(&vulkan, &stream)));
        is_named();
        let refusal = stream.alloc(MIB).unwrap_err();
        assert!(matches!(refusal, Error::OutOfHandles { .. }), "{refusal}");
        images.pop();
        drop(stream.alloc(MIB).unwrap());
        driver(|it| it.failure = Some(vk::Result::ERROR_TOO_MANY_OBJECTS));
        is_named();
        driver(|it| it.failure = None);
        bind_an_image(&vulkan, &stream);
    });
}

#[test]
fn buffers_spill_when_images_have_taken_the_other_objects() {
    for pages in [false, true] {
        on_pretended_device(|rig| {
            driver(|it| it.wants_dedicated = true);
            let settings = Vulkan::builder().capacity(64 * MIB).max_allocations(32);
            let vulkan = rig.join(settings.pages(pages && rig.handles.has_sparse_buffers));
            let device = Device::builder(vulkan.clone()).spill_to_dir(std::env::temp_dir());
            let stream = device.build().unwrap().new_stream().unwrap();
            let first = stream.alloc_spillable(2 * MIB).unwrap();
            // It has a copy in the file, since staging one would take an object too.
            first.move_to(stowmem::Tier::File).unwrap();
            drop(first.pin(&stream).unwrap());
            let images = std::iter::from_fn(|| try_an_image(&vulkan, &stream).ok());
            assert!(Vec::from_iter(images).len() >= 30);
            assert_ne!(first.tier(), Some(stowmem::Tier::Device));
        });
    }
}

#[test]
fn a_resource_lies_in_one_memory_with_or_without_pages() {
    for (pages, poison) in [(false, false), (false, true), (true, false), (true, true)] {
        run(pages, |vulkan| {
            let device = Device::builder(vulkan.clone()).poison(poison).build();
            let stream = device.unwrap().new_stream().unwrap();
            let _image = bind_an_image(&vulkan, &stream);
            let device = &vulkan.handles().device;
            let info = vk::BufferCreateInfo::default()
                .size(20 * MIB + 1)
                .usage(vk::BufferUsageFlags::VERTEX_BUFFER);
            // SAFETY: the buffer outlives its needs, and the layers check the rest.
            unsafe {
                let buffer = device.create_buffer(&info, None).unwrap();
                let memory = stream
                    .alloc(vulkan.needs_of_buffer(buffer).unwrap().request())
                    .unwrap();
                let place = vulkan.locate(memory.address()).unwrap();
                device
                    .bind_buffer_memory(buffer, place.memory, place.memory_offset)
                    .unwrap();
                device.destroy_buffer(buffer, None);
            }
        });
    }
}
