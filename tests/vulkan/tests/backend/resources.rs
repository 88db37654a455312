//! Memory for the user's own images and buffers.

use crate::pretend::{IMAGE_PAGE, driver, on_pretended_device};
use ash::vk;
use stowmem::{Buffer, Device, Error, MIB, Request, Stream};
use stowmem_vulkan::{Place, Vulkan};
use stowmem_vulkan_tests::run;

/// Makes an image, binds it to memory from `stream`, and destroys it.
fn bind_an_image(vulkan: &Vulkan, stream: &Stream) -> (Buffer, Place) {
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
        let memory = stream
            .alloc(vulkan.needs_of_image(image).unwrap().request())
            .unwrap();
        let place = vulkan.locate(memory.address()).unwrap();
        device
            .bind_image_memory(image, place.memory, place.memory_offset)
            .unwrap();
        device.destroy_image(image, None);
        (memory, place)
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
