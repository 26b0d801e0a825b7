//! What the transport assumes of a device, on two queue pairs of one port.
#![cfg(feature = "rdma")]

mod rdma {
    use std::io::ErrorKind;
    use std::sync::Arc;
    use std::time::{Duration, Instant};

    use rankwise_platform::verbs::*;
    use rankwise_platform::{Interest, Poller, Span};

    const PATIENCE: Duration = Duration::from_secs(30);
    const BOTH: RemoteAccess = RemoteAccess { read: true, write: true };

    struct Rig {
        near: QueuePair,
        far: QueuePair,
        device: Arc<Device>,
    }

    impl Rig {
        fn new() -> Self {
            let devices = devices().unwrap();
            let mut ports =
                devices.iter().flat_map(|it| it.ports.iter().map(move |port| (it, port)));
            let (info, port) = ports.find(|(_, port)| port.active).expect("no port is active");
            let gid =
                port.gids.iter().max_by_key(|it| (it.address.to_ipv4_mapped().is_some(), it.index));
            let Gid { index: own_gid_index, address: peer_gid, .. } = *gid.unwrap();
            let device = Device::open(&info.name).unwrap();
            let depths = Depths { sends: 4, receives: 2, inline: 32 };
            let [mut near, mut far] =
                [(); 2].map(|()| QueuePair::new(&device, port.number, 0, depths).unwrap());
            let numbers = [far.number(), near.number()];
            for (pair, queue_pair) in [&mut near, &mut far].into_iter().zip(numbers) {
                let path = Path {
                    queue_pair,
                    own_psn: u32::MAX,
                    peer_psn: u32::MAX,
                    lid: port.lid,
                    route: Some(GlobalRoute { own_gid_index, peer_gid, traffic_class: 0 }),
                    mtu: port.mtu,
                    read_depth: 1,
                    timeout: 18,
                    retries: 7,
                    service_level: 0,
                };
                pair.connect(&path).unwrap();
            }
            Self { near, far, device }
        }

        /// Memory that is never freed, and so may stay registered.
        fn memory(&self, bytes: &[u8], rights: RemoteAccess) -> Memory {
            let span = Span::of_mut(bytes.to_vec().leak());
            // SAFETY: the bytes are leaked, and are read only between requests.
            let region = unsafe { self.device.register(span, rights, WriteOrder::Strict) };
            Memory { span, region: region.unwrap() }
        }

        fn post(&mut self, requests: &[WorkRequest]) -> std::io::Result<()> {
            // SAFETY: all memory here is leaked.
            unsafe { self.near.post(requests) }
        }
    }

    struct Memory {
        span: Span,
        region: MemoryRegion,
    }

    impl Memory {
        fn request(&self, verb: Verb, remote: &Self) -> WorkRequest {
            WorkRequest {
                id: 7,
                verb,
                local: self.span,
                lkey: self.region.lkey(),
                remote: remote.span.ptr.addr() as u64,
                rkey: remote.region.rkey(),
                signalled: true,
                inline: false,
                fenced: false,
            }
        }

        fn bytes(&self) -> Vec<u8> {
            // SAFETY: no request is under way.
            unsafe { std::slice::from_raw_parts(self.span.ptr, self.span.len) }.to_vec()
        }
    }

    /// Sleeps on the completion channel until there is a completion.
    fn next(pair: &mut QueuePair) -> Completion {
        let start = Instant::now();
        loop {
            pair.arm().unwrap();
            if let Some(completion) = pair.poll().unwrap() {
                return completion;
            }
            Poller::default().watch(&*pair, Interest::Read).sleep(PATIENCE).unwrap();
            assert!(start.elapsed() < PATIENCE, "nothing woke it");
        }
    }

    #[test]
    #[ignore = "needs an RDMA device: cargo xtask rxe"]
    fn writes_immediates_and_reads_carry_their_bytes() {
        let mut rig = Rig::new();
        let [source, remote, target] =
            [b"ranks", b"?????", b"!!!!!"].map(|it| rig.memory(it, BOTH));
        rig.far.post_receives(1).unwrap();
        let write = source.request(Verb::WriteWithImmediate(0x0102_0304), &remote);
        let write = WorkRequest { signalled: false, inline: true, lkey: 0, ..write };
        rig.post(&[write, target.request(Verb::Read, &remote)]).unwrap();
        assert_eq!(next(&mut rig.far), Completion::Received { immediate: 0x0102_0304 });
        assert_eq!(next(&mut rig.near), Completion::Sent { id: 7 });
        assert_eq!((target.bytes(), rig.near.poll().unwrap()), (b"ranks".to_vec(), None));
    }

    #[test]
    #[ignore = "needs an RDMA device: cargo xtask rxe"]
    fn the_device_itself_refuses_what_a_key_does_not_allow() {
        let [read_only, write_only] = [true, false].map(|read| RemoteAccess { read, write: !read });
        let cases =
            [(Verb::Write, read_only, 0), (Verb::Read, write_only, 0), (Verb::Write, BOTH, 1)];
        for (verb, rights, offset) in cases {
            let mut rig = Rig::new();
            let (local, remote) = (rig.memory(b"new", BOTH), rig.memory(b"old", rights));
            let request = local.request(verb, &remote);
            rig.post(&[WorkRequest { remote: request.remote + offset, ..request }]).unwrap();
            let completion = next(&mut rig.near);
            let refused = matches!(completion, Completion::Failed(it) if it.kind == FailureKind::RemoteAccess);
            assert!(refused, "{verb:?} with {rights:?} at {offset}: {completion:?}");
            assert_eq!([local.bytes(), remote.bytes()], [b"new", b"old"]);
        }
    }

    #[test]
    #[ignore = "needs an RDMA device: cargo xtask rxe"]
    fn a_list_that_passes_a_limit_is_not_posted_at_all() {
        let mut rig = Rig::new();
        let (source, remote) = (rig.memory(&[1; 33], BOTH), rig.memory(&[0; 33], BOTH));
        let write = source.request(Verb::Write, &remote);
        let too_long = WorkRequest { local: Span { len: usize::MAX, ..write.local }, ..write };
        for list in
            [&[write; 5][..], &[write, WorkRequest { inline: true, ..write }], &[write, too_long]]
        {
            assert_eq!(rig.post(list).unwrap_err().kind(), ErrorKind::InvalidInput);
        }
        assert_eq!(rig.far.post_receives(3).unwrap_err().kind(), ErrorKind::InvalidInput);
        rig.post(&[source.request(Verb::Read, &remote)]).unwrap();
        assert_eq!(
            (next(&mut rig.near), source.bytes()),
            (Completion::Sent { id: 7 }, vec![0; 33])
        );
    }
}
