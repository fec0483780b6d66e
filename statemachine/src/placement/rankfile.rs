//! Rankfiles: lines such as `rank 3=node1 slot=1:0-2`, in any letter case.

use std::collections::BTreeMap;

use super::{
    InputError, LineError, RankEntry, hostlist,
    input::{each_line, tightened},
};

/// One entry for each line, in order.
pub fn parse(text: &str) -> Result<Vec<RankEntry>, LineError> {
    let mut entries = Vec::new();
    let mut lines = BTreeMap::new();
    each_line(text, |line, number| {
        let entry = parse_line(&tightened(line, &['=', ',', ':', ';']).to_ascii_lowercase())?;
        if let Some(first_line) = lines.insert(entry.rank, number) {
            return Err(InputError::DuplicateRank { rank: entry.rank, first_line });
        }
        entries.push(entry);
        Ok(())
    })?;
    Ok(entries)
}

fn parse_line(line: &str) -> Result<RankEntry, InputError> {
    let (rank, rest) = (line.strip_prefix("rank").and_then(|rest| rest.split_once('=')))
        .ok_or(InputError::RankLine)?;
    let (host, setting) = rest.split_once(' ').unwrap_or((rest, ""));
    let slots = match setting.split_once('=') {
        Some(("slot" | "slots", list)) => Some(list.parse()?),
        None if setting.is_empty() => None,
        _ => return Err(InputError::RankLine),
    };
    let rank = rank.trim().parse().map_err(|_| InputError::RankLine)?;
    // The account to log in as comes from the hostfile.
    let host = host.rsplit_once('@').map_or(host, |(_, host)| host);
    let entry = RankEntry { rank, host: host.into(), slots };
    if entry.relative_host().is_none() {
        hostlist::host_name(host)?;
    }
    Ok(entry)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_as_people_save_it_reads_as_a_clean_one() {
        let clean = parse("rank 0=a slot=1:0-2\nrank 1=+n1 slot=0,3\n").unwrap();
        let saved = "\u{feff}RANK\t0 = A  Slot = 1:0-2 # x\r\n\r\n rank 1=+N1 slots=0, 3";
        assert_eq!(parse(saved), Ok(clean));
    }

    #[test]
    fn anything_ambiguous_names_its_line() {
        for line in ["rank 0=b", "rank x=a", "rank 1=a slot=", "rank 1=a 2", "1=a", "rank 1=-a"] {
            assert_eq!(parse(&format!("rank 0=a\n{line}")).unwrap_err().line, 2, "{line}");
        }
    }
}
