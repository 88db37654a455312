use stowmem::core::plan::{Arena, Buffer, Planner, Slot};
use stowmem::{Device, KIB, MIB, Request, host::Host};

/// A chain in which each tensor is read to make the next.
fn chain() -> Vec<Slot> {
    let tensor = |id| Buffer::new(MIB + 100 * id as u64, id..id + 2).align(64 * KIB);
    let tensors: Vec<_> = (0..6).map(tensor).collect();
    Planner::new().plan(&tensors).unwrap().slots
}

fn device() -> Device {
    let builder = Device::builder(Host::new()).limit(8 * MIB);
    builder.spill_to_host(8 * MIB).build().unwrap()
}

#[test]
fn a_plan_runs_in_one_buffer() {
    let (slots, stream) = (chain(), device().new_stream().unwrap());
    let _misaligning = stream.alloc(300 * KIB).unwrap();
    let buffer = stream.alloc(Request::for_plan(&slots, 0)).unwrap();
    assert!(buffer.len() < 3 * MIB);
    let mut arena = Arena::bind(&slots, 0, buffer).unwrap();
    for id in 0..slots.len() {
        let range = arena.range(id).unwrap();
        let output = arena.memory_mut().view_mut(range).unwrap();
        let address = output.address();
        stream.fill(output, id as u8).unwrap();
        assert_eq!(arena.address(id), Some(address));
        assert_eq!(address % (64 * KIB), 0);
        if let Some(before) = id.checked_sub(1) {
            let input = arena.memory().view(arena.range(before).unwrap()).unwrap();
            let expected = vec![before as u8; slots[before].size as usize];
            assert!(input.as_slice::<u8>().unwrap() == expected);
        }
    }
}

#[test]
fn a_plan_is_bound_again_after_a_spill_and_refuses_a_small_buffer() {
    let (slots, stream) = (chain(), device().new_stream().unwrap());
    let spillable = stream.alloc_spillable(Request::for_plan(&slots, 0));
    let spillable = spillable.unwrap();
    let mut pin = spillable.pin_mut(&stream).unwrap();
    let mut arena = Arena::bind(&slots, 0, &mut pin).unwrap();
    let range = arena.range(3).unwrap();
    let tensor = arena.memory_mut().view_mut(range).unwrap();
    stream.fill(tensor, 9).unwrap();
    drop(pin);
    drop(stream.alloc(7 * MIB).unwrap());

    let arena = Arena::bind(&slots, 0, spillable.pin(&stream).unwrap()).unwrap();
    let tensor = arena.memory().view(arena.range(3).unwrap()).unwrap();
    assert!(tensor.as_slice::<u8>().unwrap().iter().all(|&it| it == 9));

    let refusal = Arena::bind(&slots, 0, stream.alloc(MIB).unwrap()).unwrap_err();
    assert!(refusal.to_string().contains("smaller than the plan"));
}
