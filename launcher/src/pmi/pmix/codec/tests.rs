use proptest::prelude::*;

use super::*;
use crate::pmi::seeded;

fn any_info() -> impl Strategy<Value = Info> {
    let text = || "[a-z.]{0,12}".prop_map(Bytes::from);
    let leaf = prop_oneof![
        any::<bool>().prop_map(Value::Bool),
        any::<u16>().prop_map(Value::U16),
        any::<u32>().prop_map(Value::U32),
        any::<u32>().prop_map(Value::Rank),
        (any::<u64>(), 0..64).prop_map(|(size, shift)| Value::Size(size >> shift)),
        (any::<i64>(), 0..64).prop_map(|(number, shift)| Value::Integer(number >> shift)),
        text().prop_map(Value::Text),
        any::<Vec<u8>>().prop_map(|bytes| Value::Binary(bytes.into())),
        (text(), any::<u32>()).prop_map(|(namespace, rank)| Value::Proc(Proc { namespace, rank })),
        (text(), text()).prop_map(|(name, value)| Value::Variable(name, value)),
    ];
    let info = |(key, value, qualifier)| Info { key, value, qualifier };
    (text(), leaf, any::<bool>()).prop_map(info).prop_recursive(3, 16, 4, move |inner| {
        (text(), prop::collection::vec(inner, 0..4).prop_map(Value::Infos), any::<bool>())
            .prop_map(info)
    })
}

fn encoded(info: &Info, encoding: Encoding) -> Bytes {
    let mut writer = Writer::new(encoding);
    writer.info(info);
    writer.finish()
}

#[test]
fn integers_are_laid_out_as_openpmix_lays_them_out() {
    let written = |encoding| {
        let mut writer = Writer::new(encoding);
        writer.i32(-46).u32(300).size(u64::MAX);
        writer.finish()
    };
    let v3 = [&[0xff, 0xff, 0xff, 0xd2, 0, 0, 1, 44, 0, 15], &[0xff; 8][..]].concat();
    assert_eq!(written(Encoding::V3), v3);
    assert_eq!(written(Encoding::V41), [&[91, 0xac, 2], &[0xff; 9][..]].concat());
}

#[test]
fn deep_nesting_and_vast_counts_are_refused() {
    let nest = |info, _| Info::new("nest", Value::Infos(vec![info]));
    let deep = (0..=MAX_DEPTH).fold(Info::new("leaf", Value::Undefined), nest);
    assert_eq!(Reader::new(encoded(&deep, Encoding::V41), Encoding::V41).info(), Err(Malformed));

    let mut vast = Writer::new(Encoding::V41);
    vast.text(b"key").u32(0).kind(kind::ARRAY).kind(kind::UNDEFINED).size(u64::MAX);
    assert_eq!(Reader::new(vast.finish(), Encoding::V41).info(), Err(Malformed));
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_value_reads_back_whole_or_not_at_all(
        info in any_info(),
        encoding in prop_oneof![Just(Encoding::V3), Just(Encoding::V41)],
        cut: prop::sample::Index,
    ) {
        let bytes = encoded(&info, encoding);
        let truncated = bytes.slice(..cut.index(bytes.len()));
        prop_assert_eq!(Reader::new(truncated, encoding).info(), Err(Malformed));
        let mut reader = Reader::new(bytes, encoding);
        prop_assert_eq!(reader.info(), Ok(info));
        prop_assert!(reader.is_empty());
    }
}
