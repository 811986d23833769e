//! CUDA in an image that has nothing of the driver, which must come from the node's CDI specification.

use std::process::Command;

use anyhow::{Result, ensure};

use crate::{Cluster, output};

/// Makes an image of the program `$0`, the libraries that it needs, and those of the C library that the driver needs.
const MAKE: &str = r#"
libraries=$(ldd "$0" | grep -o '/[^ ]*')
libc=$(dirname "$(echo "$libraries" | grep /libc.so)")
mkdir root && cp "$0" root/gpu-check
cp --parents -L $libraries "$libc"/libm.so.6 "$libc"/libdl.so.2 "$libc"/libpthread.so.0 "$libc"/librt.so.1 root
tar -C root -cf layer.tar .
umoci init --layout oci && umoci new --image oci:cuda && umoci raw add-layer --image oci:cuda layer.tar
"#;

/// Returns false, and prints why, if this host cannot run images. `uuid` must be the only GPU that is not drained.
pub fn check(cluster: &Cluster, uuid: &str) -> Result<bool> {
    let folder = tempfile::tempdir()?;
    let shell = |script: &str| {
        output(Command::new("sh").args(["-ec", script]).arg(std::env::current_exe()?).current_dir(folder.path()))
    };
    for (need, test) in [
        ("skopeo and umoci", "command -v skopeo; command -v umoci"),
        ("user namespaces", "unshare --map-current-user --mount true"),
        ("a CDI specification, from `nvidia-ctk cdi generate`", "grep -qsr nvidia.com/gpu /etc/cdi /var/run/cdi"),
    ] {
        if shell(test).is_err() {
            println!("NOT CHECKED: CUDA in an image needs {need}");
            return Ok(false);
        }
    }
    shell(MAKE)?;
    let image = format!("oci:{}/oci:cuda", folder.path().display());
    let said = cluster.neap(&["run", "-g", "1", "--image", &image, "--", "/gpu-check", "list"])?;
    ensure!(said == uuid, "a job in an image was given {uuid}, and said: {said}");
    println!("ok: a job in an image has a CUDA context on {uuid}, through the node's driver");
    Ok(true)
}
