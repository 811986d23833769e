//! Small images made with umoci, and a real registry to put them in.

use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};

use crate::cluster::{Cluster, Spawned, eventually, not_run, succeed};

/// Makes the layout `oci`. Its tag `one` has busybox, a file `/version`, a variable, a working folder and a command.
const MAKE: &str = r#"
mkdir -p root/bin root/etc root/app root/opt/bin && cp "$(command -v busybox)" root/bin/busybox
for name in $(busybox --list); do [ -e root/bin/$name ] || ln -s busybox root/bin/$name; done
echo one >root/version; echo tty:x:5: >root/etc/group
tar -C root -cf layer.tar .
umoci init --layout oci && umoci new --image oci:one && umoci raw add-layer --image oci:one layer.tar
umoci config --image oci:one --config.env PATH=/opt/bin:/bin --config.env FROM_IMAGE=image --config.workingdir /app \
    --config.entrypoint sh --config.cmd -c --config.cmd 'echo own command in $PWD'
rm -r root layer.tar
"#;

#[track_caller]
pub fn shell(cluster: &Cluster, script: &str) -> String {
    let mut command = Command::new("bash");
    command.args(["-e", "-c", script]).current_dir(cluster.folder.path());
    succeed(command)
}

pub fn has_programs(names: &[&str]) -> bool {
    let missing =
        names.iter().find(|name| !["/usr/bin", "/usr/sbin"].iter().any(|bin| Path::new(bin).join(name).exists()));
    missing.inspect(|name| not_run(&format!("needs {name}"))).is_none()
}

/// Adds the layout to a cluster's folder. Returns false if this host cannot run images.
pub fn add_layout(cluster: &Cluster) -> bool {
    if !has_programs(&["skopeo", "umoci", "busybox"]) {
        return false;
    }
    if !Command::new("unshare").args(["--map-current-user", "--mount", "true"]).status().unwrap().success() {
        not_run("needs user namespaces");
        return false;
    }
    shell(cluster, MAKE);
    true
}

pub fn with_images(spec: &str) -> Option<Cluster> {
    Some(Cluster::simulated(spec)).filter(add_layout)
}

/// Tags `one` with a further layer, which `script` must write to `layer.tar`. It starts in an empty folder.
pub fn derive(cluster: &Cluster, tag: &str, script: &str) {
    let add = format!("umoci raw add-layer --image ../oci:one --tag {tag} layer.tar");
    shell(cluster, &format!("mkdir next; cd next; {script}; {add}; cd ..; rm -rf next"));
}

pub fn with_version(cluster: &Cluster, tag: &str) {
    derive(cluster, tag, &format!("echo {tag} >version; tar -cf layer.tar version"));
}

pub struct Registry {
    pub address: String,
    pub process: Spawned,
}

impl Registry {
    /// The bcrypt hash of `secret`.
    const LOGIN: &str = "ada:$2b$04$abcdefghijklmnopqrstuu2r9OfJnfCsdneAXAGHnS4UpFFP8WIrW";

    pub fn start(cluster: &Cluster, is_private: bool) -> Self {
        let folder = cluster.folder.path().display();
        fs::write(cluster.path("logins"), Self::LOGIN).unwrap();
        let auth = if is_private {
            format!("auth: {{htpasswd: {{realm: lab, path: {folder}/logins}}}}")
        } else {
            String::new()
        };
        let storage = format!("storage: {{filesystem: {{rootdirectory: {folder}/registry}}}}");
        fs::write(
            cluster.path("registry.yml"),
            format!("version: 0.1\n{storage}\nhttp: {{addr: '127.0.0.1:0'}}\n{auth}"),
        )
        .unwrap();
        let mut command = Command::new("docker-registry");
        command.arg("serve").arg(cluster.path("registry.yml")).stdout(Stdio::null());
        let process = Spawned(command.stderr(fs::File::create(cluster.path("registry.log")).unwrap()).spawn().unwrap());
        let address = eventually(|| {
            let log = cluster.read("registry.log");
            let found = log.split_once("listening on ").and_then(|(_, rest)| rest.split_once('"'));
            found.map(|(address, _)| address.to_owned()).ok_or(log.clone())
        });
        Self { address, process }
    }

    /// Pushes a tag of the layout as `lab/tool:latest`, and returns that name.
    pub fn push(&self, cluster: &Cluster, tag: &str) -> String {
        let name = format!("{}/lab/tool", self.address);
        shell(
            cluster,
            &format!("skopeo copy -q --dest-tls-verify=false --dest-creds ada:secret oci:oci:{tag} docker://{name}"),
        );
        name
    }
}
