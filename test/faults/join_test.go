package faults

import (
	"encoding/json"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/lexfs/lexfs/internal/jobtest"
)

func TestDaemonsJoinInAnyOrder(t *testing.T) {
	t.Parallel()
	const nodes = 16
	j := jobtest.New(t, options(nodes, "--memory=8M"))
	for node := nodes - 1; node >= 0; node-- {
		if node != 5 {
			j.StartNode(node)
		}
	}
	addrOf(t, j.Daemons[1])
	for _, mount := range j.Mounts {
		if jobtest.Mounted(mount) {
			t.Fatalf("%s is mounted before the job is whole", mount)
		}
	}
	j.StartNode(5)
	j.AwaitMounts()

	// A node that has left still owns its extents.
	wantExit(t, jobtest.Lexfs(t, "unmount", j.Mounts[0]), 0)
	newRank(t).store(j.Path(7, "f"), 1, 2*nodes*extent)
	for _, mount := range j.Mounts[1:] {
		wantExit(t, jobtest.Lexfs(t, "unmount", mount), 0)
	}
	wantNames(t, j.Backing, "f") // as soon as the last has returned
	wantBytes(t, j.Backing+"/f", 1, 2*nodes*extent)
	j.Stop()
}

func TestAPeerNeverComes(t *testing.T) {
	t.Parallel()
	j := jobtest.New(t, options(5))
	wantExit(t, j.StartNode(1, "--join-timeout=0.3").Wait(), 3, "node 0 never came")
	j.StartNode(1)
	wantExit(t, j.StartNode(0, "--join-timeout=4s").Wait(), 3, "nodes 2-4 of 5 never came")
	wantExit(t, j.Daemons[1].Wait(), 3, "nodes 2-4 of 5 never came")
	wantNames(t, j.Backing, "")

	for _, node := range []int{0, 1} {
		addrOf(t, j.StartNode(node))
	}
	for _, node := range []int{1, 0} {
		j.Daemons[node].Signal(syscall.SIGTERM)
		wantExit(t, j.Daemons[node].Wait(), 3, "SIGTERM")
	}
	wantNames(t, j.Backing, "")
}

func TestOneNodeCannotMount(t *testing.T) {
	t.Parallel()
	j := jobtest.New(t, options(2))
	addrOf(t, j.StartNode(0))
	must(t, os.Remove(j.Mounts[0]))
	j.StartNode(1)
	for _, r := range j.Wait() {
		wantExit(t, r, 3, "could not mount", "node 0: ")
	}
	if wantNames(t, j.Backing, ""); jobtest.Mounted(j.Mounts[1]) {
		t.Error("node 1 stays mounted")
	}
}

// editRendezvous changes what node 0 has published.
func editRendezvous(t *testing.T, backing string, edit func(map[string]any)) (undo func()) {
	t.Helper()
	var names []string
	jobtest.Eventually(t, "the rendezvous", func() bool {
		names, _ = filepath.Glob(backing + "/.lexfs-test/*/invitation")
		return len(names) == 1
	})
	before, err := os.ReadFile(names[0])
	var invitation map[string]any
	must(t, err, json.Unmarshal(before, &invitation))
	edit(invitation)
	after, err := json.Marshal(invitation)
	must(t, err, os.WriteFile(names[0], after, 0))
	return func() { must(t, os.WriteFile(names[0], before, 0)) }
}

func TestWrongDaemonsAreRefused(t *testing.T) {
	t.Parallel()
	j := jobtest.New(t, options(2))
	j.StartNode(0)
	for flag, word := range map[string]string{
		"--encrypt": "--encrypt is true here and false there", "--extent=1M": "--extent", "--nodes=3": "--nodes",
		"--rules=" + withRule(t, jobtest.Options{}).Flags[1]: "--rules",
	} {
		wantExit(t, j.StartNode(1, flag).Wait(), 2, word)
	}
	undo := editRendezvous(t, j.Backing, func(i map[string]any) { i["terms"].(map[string]any)["lexfs version"] = "0.0.1" })
	wantExit(t, j.StartNode(1).Wait(), 2, "version", "0.0.1")
	undo()
	undo = editRendezvous(t, j.Backing, func(i map[string]any) { i["secret"] = "AAAA" })
	wantExit(t, j.StartNode(1).Wait(), 3, "another job")
	undo()
	j.StartNode(1)
	j.AwaitMounts()

	twin := jobtest.New(t, jobtest.Options{Nodes: 2, Backing: []string{j.Backing}, Flags: options(2).Flags})
	wantExit(t, twin.StartNode(0).Wait(), 3, "already running")
	wantExit(t, twin.StartNode(1).Wait(), 3, "already joined")
	wantExit(t, jobtest.Lexfs(t, "mount", t.TempDir(), j.Mounts[0]), 3, "in use")

	other := jobtest.Start(t, jobtest.Options{Nodes: 2, Backing: []string{j.Backing}, Job: "other"})
	r := newRank(t)
	r.store(j.Path(1, "ours"), 1, span)
	r.store(other.Path(1, "theirs"), 2, span)
	j.Stop()
	other.Stop()
	wantExit(t, other.Daemons[0].Wait(), 0, "other jobs")
	wantNames(t, j.Backing, "ours theirs")
}

func TestADeadRendezvousFromAnotherMachineIsPassedOver(t *testing.T) {
	t.Parallel()
	j := jobtest.New(t, options(2))
	j.StartNode(0)
	editRendezvous(t, j.Backing, func(i map[string]any) { i["leader"].(map[string]any)["kernel"] = "another" })
	j.Daemons[0].Signal(syscall.SIGKILL)
	j.Daemons[0].Wait()
	j.StartNode(1, "--log-level=debug", "--peer-timeout=1m")
	jobtest.Eventually(t, "node 1 to try it", func() bool { return strings.Contains(j.Daemons[1].Stderr(), "rendezvous") })
	j.StartNode(0)
	j.AwaitMounts()
	j.Stop()
}

func TestOtherUsers(t *testing.T) {
	t.Parallel()
	j := jobtest.New(t, options(2))
	state, outside := j.Backing+"/.lexfs-test", t.TempDir()
	must(t, os.Chmod(j.Backing, 0o777))
	plants := map[string]func() error{
		"a link":    func() error { return os.Symlink(outside, state) },
		"mode 0777": func() error { must(t, os.Mkdir(state, 0o700)); return os.Chmod(state, 0o777) },
	}
	if os.Geteuid() == 0 {
		plants["owner 65534"] = func() error { must(t, os.Mkdir(state, 0o700)); return os.Chown(state, 65534, 65534) }
	}
	for word, plant := range plants {
		must(t, plant())
		for node := range 2 {
			wantExit(t, j.StartNode(node).Wait(), 3, "cannot be trusted", word)
		}
		wantNames(t, state, "")
		must(t, os.Remove(state))
	}

	j.StartNode(0)
	j.StartNode(1)
	j.AwaitMounts()
	var secret string
	editRendezvous(t, j.Backing, func(i map[string]any) { secret = i["secret"].(string) })
	must(t, filepath.WalkDir(state, func(name string, _ fs.DirEntry, _ error) error {
		info, err := os.Lstat(name)
		if err == nil && info.Mode()&0o077 != 0 {
			t.Errorf("%s has mode %v", name, info.Mode())
		}
		return err
	}))
	args, err := os.ReadFile(fmt.Sprintf("/proc/%d/cmdline", j.Pid(1)))
	must(t, err)

	// The name and its directory become links before the other owner has opened the file.
	must(t, os.Mkdir(j.Backing+"/dir", 0o777), os.WriteFile(outside+"/f", []byte("precious"), 0o644))
	r := newRank(t)
	inTop, inDir := r.open(j.Path(0, "f")), r.open(j.Path(0, "dir/f"))
	must(t, os.Rename(j.Backing+"/f", j.Backing+"/moved"), os.Symlink(outside+"/f", j.Backing+"/f"),
		os.Rename(j.Backing+"/dir", j.Backing+"/moved dir"), os.Symlink(outside, j.Backing+"/dir"))
	for _, f := range []file{inTop, inDir} {
		must(t, f.write(1, 0, span), f.sync(), f.close())
	}
	for _, result := range j.End() {
		if wantExit(t, result, 0); strings.Contains(result.Stderr+string(args), secret) {
			t.Error("the secret is in the log or the arguments")
		}
	}
	if got, _ := os.ReadFile(outside + "/f"); string(got) != "precious" {
		t.Error("a write followed a link")
	}
	wantBytes(t, j.Backing+"/moved", 1, span)
	wantBytes(t, j.Backing+"/moved dir/f", 1, span)
}
