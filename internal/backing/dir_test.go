package backing

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func newDir(t *testing.T, fault Fault) *Dir {
	path := filepath.Join(t.TempDir(), "backing")
	must(t, os.Mkdir(path, 0o755))
	d, err := OpenDir(path, Options{Fault: fault})
	must(t, err)
	t.Cleanup(func() { must(t, d.Close()) })
	return d
}

// everyCall tries each way in which a name reaches the kernel. The directory must hold a file "inside".
func everyCall(d *Dir, name string) map[string]error {
	second := func(_ any, err error) error { return err }
	return map[string]error{
		"open":        second(d.Open(name, os.O_RDWR|os.O_CREATE|os.O_TRUNC, 0o644)),
		"sub":         second(d.Sub(name)),
		"stat":        second(d.Stat(name)),
		"list":        second(d.List(name)),
		"read":        second(d.ReadFile(name, 100)),
		"readlink":    second(d.Readlink(name)),
		"syncdir":     d.SyncDir(name),
		"mkdir":       d.Mkdir(name, 0o755),
		"mknod":       d.Mknod(name, unix.S_IFIFO|0o644, 0),
		"symlink":     d.Symlink("inside", name),
		"link from":   d.Link(name, "new"),
		"link to":     d.Link("inside", name),
		"rename from": d.Rename(name, "new", 0),
		"rename to":   d.Rename("inside", name, 0),
		"inode":       d.WithInode(name, func(i Inode) error { return i.Chmod(0o600) }),
		"unlink":      d.Unlink(name),
		"rmdir":       d.Rmdir(name),
	}
}

// withOutside returns a directory with links to a neighbour, which the test must leave as it is.
func withOutside(t *testing.T) (d *Dir, outside string) {
	d = newDir(t, nil)
	outside = filepath.Join(filepath.Dir(d.Path()), "outside")
	file := filepath.Join(outside, "file")
	must(t, errors.Join(os.MkdirAll(filepath.Join(outside, "dir"), 0o755), os.WriteFile(file, []byte("untouched"), 0o644),
		d.Mknod("inside", unix.S_IFREG|0o644, 0), d.Mkdir("sub", 0o755),
		d.Symlink(outside, "out"), d.Symlink("../../outside", "sub/out"), d.Symlink(file, "leaf"), d.Symlink(outside+"/new", "dangling")))
	before, err := os.Stat(file)
	must(t, err)
	t.Cleanup(func() {
		text, _ := os.ReadFile(file)
		entries, _ := os.ReadDir(outside)
		if after, err := os.Stat(file); err != nil || after.Mode() != before.Mode() || string(text) != "untouched" || len(entries) != 2 {
			t.Errorf("the outside has changed: %v, %q, %v", entries, text, err)
		}
	})
	return d, outside
}

func descriptors(t *testing.T) int {
	entries, err := os.ReadDir("/proc/self/fd")
	must(t, err)
	return len(entries)
}

func TestNoNameLeavesTheDirectory(t *testing.T) {
	d, outside := withOutside(t)
	before := descriptors(t)
	for _, name := range []string{
		"", "..", "../outside/file", "sub/../../outside/file", outside + "/file", "sub/../inside", "./inside", "sub//x", "sub/", "out/.", "inside\x00x",
		"out/file", "out/dir", "out/new", "sub/out/file", "sub/out/dir/new",
	} {
		for call, err := range everyCall(d, name) {
			if !errors.Is(err, unix.EINVAL) && !errors.Is(err, unix.ENOTDIR) {
				t.Errorf("%s %q: %v", call, name, err)
			}
		}
	}
	if after := descriptors(t); after != before {
		t.Errorf("%d descriptors became %d", before, after)
	}
}

func TestALinkIsNeverFollowed(t *testing.T) {
	d, outside := withOutside(t)
	for _, name := range []string{"leaf", "dangling", "out"} {
		if _, err := d.Open(name, os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o644); !errors.Is(err, unix.ELOOP) {
			t.Errorf("open %s: %v", name, err)
		}
		_, listed := d.List(name)
		if _, entered := d.Sub(name); listed == nil || entered == nil {
			t.Errorf("%s was taken for a directory: %v, %v", name, listed, entered)
		}
		must(t, d.Link(name, name+"2"))
		if st, err := d.Stat(name + "2"); err != nil || st.Mode&unix.S_IFMT != unix.S_IFLNK {
			t.Errorf("a second name of %s has mode %o, %v", name, st.Mode, err)
		}
		_ = d.WithInode(name, func(i Inode) error { return i.Chmod(0o600) }) // kernels differ; the target must not change
	}
	if target, err := d.Readlink("out"); err != nil || target != outside {
		t.Errorf("readlink: %q, %v", target, err)
	}
	must(t, errors.Join(d.Rename("inside", "leaf", 0), d.Unlink("out")))
}

func TestTheDescriptorOutlivesThePath(t *testing.T) {
	d := newDir(t, nil)
	must(t, errors.Join(os.Rename(d.Path(), d.Path()+".moved"), os.Mkdir(d.Path(), 0o755), d.Mkdir("made", 0o755)))
	_, err := os.Stat(d.Path() + ".moved/made")
	must(t, err)
}

func TestListIsWholeAndSorted(t *testing.T) {
	d := newDir(t, nil)
	want := []string{"\xff not UTF-8", "line\nbreak", ".hidden", strings.Repeat("n", unix.NAME_MAX)}
	for i := range 400 { // more than one buffer of entries
		want = append(want, fmt.Sprintf("%0150d", i))
	}
	for _, name := range want {
		must(t, d.Mknod(name, unix.S_IFREG|0o644, 0))
	}
	slices.Sort(want)
	entries, err := d.List(".")
	if err != nil || len(entries) != len(want) {
		t.Fatalf("%d entries, %v; want %d", len(entries), err, len(want))
	}
	for i, e := range entries {
		if st, err := d.Stat(want[i]); err != nil || e.Name != want[i] || e.Ino != st.Ino || e.Type != 0 && e.Type != unix.S_IFREG {
			t.Fatalf("entry %d is %+v, want %q with inode %d; %v", i, e, want[i], st.Ino, err)
		}
	}
}

func TestReadFileHasALimitAndNeverWaitsForAPipe(t *testing.T) {
	d := newDir(t, nil)
	must(t, errors.Join(os.WriteFile(d.Path()+"/five", []byte("12345"), 0o644), d.Mknod("pipe", unix.S_IFIFO|0o644, 0)))
	if text, err := d.ReadFile("five", 5); err != nil || string(text) != "12345" {
		t.Errorf("at the limit: %q, %v", text, err)
	}
	if _, err := d.ReadFile("five", 4); !errors.Is(err, unix.EFBIG) {
		t.Errorf("past the limit: %v", err)
	}
	if _, err := d.ReadFile("pipe", 4); err == nil {
		t.Error("read a pipe")
	}
}

func TestAFaultFailsACallOnANameBeforeItActs(t *testing.T) {
	d := newDir(t, func(Op, string) error { return unix.EDQUOT })
	must(t, os.WriteFile(d.Path()+"/inside", nil, 0o644))
	for call, err := range everyCall(d, "name") {
		if _, named := errors.AsType[*fs.PathError](err); !named || !errors.Is(err, unix.EDQUOT) {
			t.Errorf("%s: %v", call, err)
		}
	}
	if entries, err := os.ReadDir(d.Path()); err != nil || len(entries) != 1 || entries[0].Name() != "inside" {
		t.Errorf("the directory holds %v, %v", entries, err)
	}
}
