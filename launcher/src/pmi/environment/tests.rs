//! Which remedies are chosen for a real program, as its site's file varies.

use std::{fs, process};

use super::*;
use crate::pmi::World;

/// The Open MPI parameters chosen for a program that is linked to it.
fn chosen(site_file: Option<&str>, inherited: &[(&str, &str)], fabric: bool) -> Vec<String> {
    let site = tempfile::tempdir().unwrap();
    if let Some(text) = site_file {
        fs::write(site.path().join("openmpi-mca-params.conf"), text).unwrap();
    }
    let (source, program) = (site.path().join("main.c"), site.path().join("main"));
    fs::write(&source, "#include <mpi.h>\nint main(void) { return MPI_Init(0, 0); }").unwrap();
    assert!(
        process::Command::new("mpicc.openmpi")
            .arg(source)
            .arg("-o")
            .arg(&program)
            .status()
            .unwrap()
            .success()
    );

    let share = NodeShare::new("node", (0..1).into());
    let world = World { fabric, ..World::on(std::slice::from_ref(&share.ranks)) };
    let machine = Machine::holding(&share, &world);
    let view = View { world: world.into(), local: share.ranks.clone() };
    let address = "127.0.0.1:1".parse().unwrap();
    let mut environment = Environment::new(view, machine, &share, address);
    let variables = inherited.iter().map(|&(name, value)| (name.into(), value.into()));
    let variables = &variables.chain([("OPAL_SYSCONFDIR".into(), site.path().into())]).collect();
    let (file, directory) = (&*program, site.path());
    environment.for_program(&Command { file, arguments: Vec::new(), directory, variables });
    let parameter = |(name, value): &(String, String)| {
        Some(format!("{}={value}", name.strip_prefix("OMPI_MCA_")?))
    };
    environment.tuned().iter().filter_map(parameter).collect()
}

const BTL: &str = "btl=^ofi,uct,usnic";
const MTL: &str = "mtl=^ofi,psm,psm2";
const PML: &str = "pml=^ucx";

#[test]
#[ignore = "needs Open MPI"]
fn a_sites_exclusions_are_kept_and_its_selections_left_alone() {
    assert_eq!(chosen(Some("unrelated = 1\n# btl = tcp"), &[], false), [BTL, MTL, PML]);
    assert_eq!(
        chosen(Some("btl = ^uct, openib\nmtl=psm2"), &[], false),
        ["btl=^uct,openib,ofi,usnic", PML]
    );
    assert_eq!(chosen(Some("--mca btl self,tcp\r\n"), &[], false), [MTL, PML]);
    assert_eq!(chosen(Some(""), &[("OMPI_MCA_mtl", "^psm")], false), [BTL, PML]);
}

#[test]
#[ignore = "needs Open MPI"]
fn no_transport_is_excluded_with_fabric_hardware_or_when_unsure() {
    assert!(chosen(Some(""), &[], true).is_empty());
    assert!(chosen(None, &[], false).is_empty());
    assert!(chosen(Some("pml = cm"), &[], false).is_empty());
    assert!(chosen(Some("pml = ^ob1"), &[], false).is_empty());
    assert!(chosen(Some(""), &[("OMPI_MCA_mca_base_param_files", "other")], false).is_empty());
}

#[test]
#[ignore = "needs Open MPI"]
fn a_transport_that_someone_has_configured_is_kept() {
    let provider = [("OMPI_MCA_mtl_ofi_provider_include", "tcp")];
    assert_eq!(chosen(Some("opal_common_ucx_tls = any"), &provider, false), [BTL, "mtl=^psm,psm2"]);
}
