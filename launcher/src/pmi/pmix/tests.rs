//! Both protocols' servers, fed requests as a client library would write them, and worse.

use bytes::BytesMut;
use proptest::prelude::*;

use super::{codec::Reader, *};
use crate::pmi::{
    World, seeded,
    service::{ConnectionId, Service, Violation},
};

const CONNECTION: ConnectionId = ConnectionId(1);

fn world() -> World {
    World::on(&[(0..1).into(), (1..2).into()])
}

fn service(pmi1_rank: Option<Rank>) -> Service {
    let view = View { world: world().into(), local: (0..1).into() };
    let machine = Machine { hostname: "localhost".into(), crowded: false };
    let mut service = Service::new(view, machine, "/nonexistent".into());
    service.open(CONNECTION, pmi1_rank);
    service
}

fn hello(namespace: &str, rank: u32, encoding: &str) -> Vec<u8> {
    let body = [
        &b"native\0\0\0\0\x08uid_gid_\0"[..],
        namespace.as_bytes(),
        b"\0",
        &rank.to_be_bytes(),
        b"5.0.8\0",
        encoding.as_bytes(),
        b"\0\x01hash\0",
    ]
    .concat();
    [&[0xff; 8][..], &(body.len() as u32).to_ne_bytes(), &[0; 4], &body].concat()
}

fn connected(encoding: Encoding) -> Service {
    let mut service = service(None);
    let name = format!("{encoding:?}").to_lowercase();
    service.receive(CONNECTION, &hello(&world().namespace(), 0, &name)).unwrap();
    assert_eq!(service.take_output(), [(CONNECTION, vec![0; 8].into())]);
    service.take_notices();
    service
}

/// Sends a request, and gives its reply if that comes at once.
fn ask(service: &mut Service, request: &[u8]) -> Option<Bytes> {
    service.receive(CONNECTION, &[&header(Tag(100), request), request].concat()).unwrap();
    let mut output: BytesMut = service.take_output().into_iter().flat_map(|(_, it)| it).collect();
    let (tag, reply) = next_message(&mut output).unwrap()?;
    assert_eq!((tag, output.len()), (Tag(100), 0));
    Some(reply)
}

fn command(number: u8, encoding: Encoding, write: impl FnOnce(&mut Writer)) -> Bytes {
    let mut out = Writer::new(encoding);
    write(out.one().raw(&[number]));
    out.finish()
}

fn status(reply: Option<Bytes>, encoding: Encoding) -> Status {
    Status(Reader::new(reply.unwrap(), encoding).one(|it| it.signed(4)).unwrap() as i32)
}

fn with_infos<'a>(out: &'a mut Writer, infos: &[Info]) -> &'a mut Writer {
    infos.iter().fold(out.list(infos.len()), Writer::info)
}

/// One well-formed request of each shape.
fn requests(encoding: Encoding) -> Vec<Bytes> {
    let namespace = Bytes::from(world().namespace());
    let procs = |out: &mut Writer, rank| {
        out.list(1).proc(&Proc { namespace: namespace.clone(), rank });
    };
    let nested = Value::Infos(vec![Info::new("pmix.grp.lclid", Value::Size(3))]);
    let infos = [Info::new("pmix.grp.info", nested), Info::new("name", Value::text("port"))];
    vec![
        command(0, encoding, |_| ()),
        command(1, encoding, |out| _ = out.one().i32(3).one().text(b"why")),
        command(2, encoding, |out| _ = out.one().raw(&[2]).one().raw(&[1]).binary(b"entries")),
        command(3, encoding, |out| procs(out, WILDCARD)),
        command(4, encoding, |out| _ = with_infos(out.one().text(&namespace).one().u32(1), &infos)),
        command(6, encoding, |out| _ = with_infos(out.one().u32(0), &infos[1..])),
        command(7, encoding, |out| _ = out.one().u32(0).one().size(1).one().text(b"name").list(0)),
        command(10, encoding, |out| procs(out, 0)),
        command(15, encoding, |out| _ = out.list(1).i32(1).text(b"pmix.qry.psets").size(0)),
        command(24, encoding, |out| {
            procs(out.one().text(b"group"), 0);
            with_infos(out, &infos);
        }),
    ]
}

#[test]
fn only_this_nodes_ranks_are_admitted() {
    let ours = world().namespace();
    for hello in [hello("other", 0, "v41"), hello(&ours, 1, "v41"), hello(&ours, 0, "v12")] {
        let mut service = service(None);
        assert_eq!(service.receive(CONNECTION, &hello), Err(Violation));
        assert_eq!(service.take_output(), [(CONNECTION, (-47_i32).to_be_bytes().to_vec().into())]);
        assert!(service.take_notices().is_empty());
    }
}

#[test]
fn unknown_and_truncated_requests_get_errors() {
    for encoding in [Encoding::V3, Encoding::V41] {
        let service = &mut connected(encoding);
        let allocate = command(17, encoding, |_| ());
        assert_eq!(status(ask(service, &allocate), encoding), Status::UNSUPPORTED);
        for request in requests(encoding) {
            assert!(Request::parse(request.clone(), encoding).is_ok());
            let truncated = &request[..request.len() - 1];
            assert_eq!(status(ask(service, truncated), encoding), Status::MALFORMED);
        }
    }
}

#[test]
fn an_oversized_message_is_refused_by_its_header() {
    let header = [0, 100, 1 << 30, 0].map(u32::to_be_bytes).concat();
    assert_eq!(connected(Encoding::V41).receive(CONNECTION, &header), Err(Violation));
}

#[test]
fn a_directory_is_cleaned_up_only_if_all_of_it_is_wanted_gone() {
    let tree = || Info::new("pmix.reg.cleanupdir", Value::text("/a,/b"));
    let flag = |key| Info::new(key, Value::Bool(true));
    let paths = |infos| paths_to_clean(&Infos(infos));
    assert_eq!(paths(vec![tree(), flag("pmix.clnup.recurse")]), Ok(vec!["/a".into(), "/b".into()]));
    assert_eq!(paths(vec![tree()]), Err(Failure::Unsupported));
    let keep_top = vec![tree(), flag("pmix.clnup.recurse"), flag("pmix.clnup.lvtop")];
    assert_eq!(paths(keep_top), Err(Failure::Unsupported));
    let relative = vec![Info::new("pmix.reg.cleanup", Value::text("file"))];
    assert_eq!(paths(relative), Err(Failure::Invalid));
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_damaged_pmix_request_is_answered_or_passed_on(
        encoding in prop_oneof![Just(Encoding::V3), Just(Encoding::V41)],
        damage in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 0..4),
    ) {
        for request in requests(encoding) {
            let mut request = request.to_vec();
            for (at, byte) in &damage {
                *at.get_mut(&mut request) = *byte;
            }
            let service = &mut connected(encoding);
            let answered = ask(service, &request).is_some();
            // A get for the rank itself waits for its commit.
            let needs_no_answer = matches!(
                Request::parse(request.into(), encoding),
                Ok(Request::DeregisterEvents | Request::Get(Proc { rank: 0, .. }, _))
            );
            prop_assert!(answered || needs_no_answer || !service.take_notices().is_empty());
        }
    }

    #[test]
    fn a_damaged_hello_admits_no_other_rank(
        damage in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 1..4),
        more: Vec<u8>,
    ) {
        let mut bytes = hello(&world().namespace(), 0, "v41");
        for (at, byte) in damage {
            *at.get_mut(&mut bytes) = byte;
        }
        let mut service = service(None);
        service.receive(CONNECTION, &[bytes, more].concat()).ok();
        prop_assert!(service.rank_of(CONNECTION).is_none_or(|rank| rank == Rank(0)));
    }

    #[test]
    fn any_pmi1_input_gets_only_whole_lines_back(
        input in prop::string::bytes_regex(concat!(
            "((cmd=(init|put|get|barrier_in|abort|publish_name|lookup_name)|mcmd=spawn|endcmd)",
            "([ \n](key|value|group|service|port|exitcode|nprocs|execname|totspawns|arg1|pmi_version)",
            "=(WORLD|NODE|[0-9]{1,11}|[,:-]|(?s-u:.)){0,4}){0,4}\n){0,6}",
        )).unwrap(),
    ) {
        let mut service = service(Some(Rank(0)));
        prop_assert_eq!(service.receive(CONNECTION, &input), Ok(()));
        for (_, line) in service.take_output() {
            prop_assert!(line.starts_with(b"cmd="));
            prop_assert_eq!(memchr::memchr(b'\n', &line), Some(line.len() - 1));
        }
    }
}
