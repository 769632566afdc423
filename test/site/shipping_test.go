package site_test

import (
	"debug/elf"
	"os"
	"path/filepath"
	"runtime"
	"testing"

	"github.com/lexfs/lexfs/internal/jobtest"
)

// clone makes a repository of the working tree, tagged v1.2.3, and clones its URL.
func clone(t *testing.T) string {
	t.Helper()
	jobtest.Need(t, "git", "make")
	dir := t.TempDir()
	cmd := command(dir, "sh", "-ec", `
git init -q --bare origin
origin() { git --git-dir=origin --work-tree="$0" -c user.name=test -c user.email=test@localhost "$@"; }
origin add -A
origin commit -qm release
origin tag v1.2.3
git clone -q "file://$PWD/origin" lexfs`, jobtest.Root(t))
	cmd.Env = append(cmd.Env, "GIT_CONFIG_GLOBAL=/dev/null")
	succeed(t, cmd)
	return filepath.Join(dir, "lexfs")
}

// build runs make without the harness's limit on time, which a cold build may pass.
func build(t *testing.T, checkout string, args ...string) {
	t.Helper()
	if out, err := command(checkout, append([]string{"make"}, args...)...).CombinedOutput(); err != nil {
		t.Fatalf("make %q: %v\n%s", args, err, out)
	}
}

// works checks an installation's parts, and runs a job with it.
func works(t *testing.T, prefix string) {
	t.Helper()
	for _, part := range []string{
		"lib/systemd/system/lexfs@.service", "libexec/lexfs/slurm-prolog", "libexec/lexfs/slurm-epilog", "libexec/lexfs/job-daemon",
		"share/man/man1/lexfs-run.1", "share/doc/lexfs/clusters.md",
		"share/bash-completion/completions/lexfs", "share/zsh/site-functions/_lexfs", "share/fish/vendor_completions.d/lexfs.fish",
	} {
		if len(read(t, filepath.Join(prefix, part))) == 0 {
			t.Errorf("%s is empty", part)
		}
	}
	dir := t.TempDir()
	data := seed(t, dir, 5<<20)
	cmd := command(dir, "sh", "-ec", `lexfs version; mkdir out; lexfs run out --local-nodes 2 -- sh -c 'cp input "$LEXFS_DIR/1/copy"'`)
	cmd.Env = append(cmd.Env, "PATH="+prefix+"/bin:"+os.Getenv("PATH"))
	mentions(t, succeed(t, cmd).Stdout, "lexfs 1.2.3 ")
	holds(t, filepath.Join(dir, "out", "copy"), data)
}

func TestInstallFromAClone(t *testing.T) {
	t.Parallel()
	jobtest.NeedFUSE(t)
	checkout, prefix := clone(t), filepath.Join(t.TempDir(), "my tools")
	build(t, checkout, "install", "PREFIX="+prefix)
	must(t, os.RemoveAll(checkout))
	works(t, prefix)
}

func TestInstallFromPackages(t *testing.T) {
	t.Parallel()
	if os.Getenv("CI") != "true" && os.Getenv("LEXFS_TEST_PACKAGES") == "" {
		t.Skip("this test downloads nfpm and builds for two machines: set LEXFS_TEST_PACKAGES=1")
	}
	jobtest.NeedFUSE(t)
	jobtest.NeedRoot(t)
	jobtest.Need(t, "dpkg", "rpm", "tar")
	checkout, dist := clone(t), t.TempDir()
	build(t, checkout, "package", "DIST="+dist)
	must(t, os.RemoveAll(checkout))

	for arch, machine := range map[string]struct {
		rpm string
		elf elf.Machine
	}{"amd64": {"x86_64", elf.EM_X86_64}, "arm64": {"aarch64", elf.EM_AARCH64}} {
		// Each script installs into the root $0, with a database of its own and no fuse3 in it.
		for file, script := range map[string]string{
			"lexfs_1.2.3_" + arch + ".deb": `mkdir -p "$0/var/lib/dpkg"
dpkg --root="$0" --log=/dev/null --force-depends,architecture --install "$1" && test -s "$0/etc/lexfs/lexfs.env"`,
			"lexfs-1.2.3-1." + machine.rpm + ".rpm": `rpm --root="$0" --dbpath=/db --nodeps --ignorearch --noplugins --install "$1" &&
test -s "$0/etc/lexfs/lexfs.env"`,
			"lexfs-1.2.3-linux-" + arch + ".tar.gz": `mkdir "$0/usr" && tar -C "$0/usr" --strip-components=1 -xf "$1"`,
		} {
			t.Run(file, func(t *testing.T) {
				root := t.TempDir()
				succeed(t, command(dist, "sh", "-ec", script, root, file))
				binary, err := elf.Open(root + "/usr/bin/lexfs")
				must(t, err)
				defer binary.Close()
				if binary.Machine != machine.elf || binary.Section(".interp") != nil {
					t.Errorf("the binary is for %s, or is not static", binary.Machine)
				}
				if arch == runtime.GOARCH {
					works(t, root+"/usr")
				}
			})
		}
	}
}
