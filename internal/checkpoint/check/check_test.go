package check

import (
	"errors"
	"maps"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/lexfs/lexfs/internal/backing"
	"github.com/lexfs/lexfs/internal/checkpoint/description"
	"github.com/lexfs/lexfs/internal/checkpoint/partial"
	"github.com/lexfs/lexfs/internal/exit"
	"github.com/lexfs/lexfs/internal/state"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// A job writes real journals, with no daemon.
type job struct {
	*testing.T
	*state.Journal
	files *backing.Dir
}

func openDir(t *testing.T, path string) *backing.Dir {
	dir, err := backing.OpenDir(path, backing.Options{})
	must(t, err)
	t.Cleanup(func() { must(t, dir.Close()) })
	return dir
}

func newJob(t *testing.T, files, stateDir string) job {
	j := job{T: t, files: openDir(t, files)}
	attempt, err := state.Begin(openDir(t, stateDir), "41")
	must(t, err)
	j.Journal, err = attempt.OpenJournal(j.files, 0)
	must(t, err)
	t.Cleanup(func() { must(t, errors.Join(j.Close(false), attempt.Close())) })
	return j
}

func (j job) path(name string) string { return filepath.Join(j.files.Path(), name) }

// write returns the file's inode number, which serves as its id too.
func (j job) write(name, text string) uint64 {
	must(j.T, os.MkdirAll(filepath.Dir(j.path(name)), 0o755))
	must(j.T, os.WriteFile(j.path(name), []byte(text), 0o644))
	st, err := j.files.Stat(name)
	must(j.T, err)
	ino := st.Ino
	must(j.T, j.Begin(ino, name, ino))
	return ino
}

// publish leaves the hidden file's record open, as a crash may.
func (j job) publish(name, text string) {
	hidden, sum := partial.Name("41", name), description.NewAccumulator(1)
	j.write(hidden, text)
	sum.Add(0, []byte(text))
	d := &description.Description{Global: []int64{int64(len(text))}, Order: description.C, Element: 1, Checksum: sum.Sum()}
	must(j.T, description.Publish(j.files, hidden, name, d, nil))
}

func (j job) expect(o Options, path string, want map[string]Status) map[string]File {
	j.Helper()
	files, err := Paths([]string{j.path(path)}, o)
	must(j.T, err)
	got, byName := map[string]Status{}, map[string]File{}
	for _, f := range files {
		name, _ := within(j.files.Path(), f.Path)
		got[name], byName[name] = f.Status, f
	}
	if !maps.Equal(got, want) {
		j.Errorf("%s: got %v, want %v", path, got, want)
	}
	return byName
}

func TestRecordsAreFoundFromAboveAndBelow(t *testing.T) {
	top := filepath.Join(t.TempDir(), "backing")
	must(t, os.Mkdir(top, 0o755))
	j := newJob(t, top, top)
	must(t, j.End(j.write("synced", "x")))
	j.write("a/b/flying", "x")
	j.write("renamed", "x")
	must(t, os.Rename(j.path("renamed"), j.path("a/new\xff")))
	stopped, failed := j.write("stopped", "x"), j.write("failed", "x")
	must(t, errors.Join(j.Interrupt(stopped, "stopped", stopped, true), j.End(stopped), j.Fail(failed, "failed", failed, "no space left")))
	want := map[string]Status{"synced": Unverified, "a/b/flying": Incomplete, "a/new\xff": Incomplete, "stopped": Interrupted, "failed": Incomplete}

	files := j.expect(Options{}, "..", want)
	if !strings.Contains(files["a/b/flying"].Reason, "job 41 is running") || !strings.Contains(files["failed"].Reason, "no space left") {
		t.Errorf("the reasons are %+v", files)
	}
	must(t, j.Close(false))
	if files := j.expect(Options{}, ".", want); !strings.Contains(files["a/b/flying"].Reason, "job 41 ended") {
		t.Errorf("the reasons are %+v", files)
	}
	for name, status := range want {
		j.expect(Options{}, name, map[string]Status{name: status})
	}
	t.Chdir(j.path("a/b"))
	if files, err := Paths([]string{"."}, Options{}); err != nil || len(files) != 1 || files[0].Path != "flying" || exit.Code(Err(files)) != exit.Data {
		t.Errorf("from inside: %+v, %v", files, err)
	}
}

func TestStateKeptElsewhere(t *testing.T) {
	elsewhere := t.TempDir()
	j := newJob(t, t.TempDir(), elsewhere)
	j.write("flying", "x")
	j.expect(Options{State: elsewhere}, ".", map[string]Status{"flying": Incomplete})
}

func TestCheckpoints(t *testing.T) {
	top := t.TempDir()
	j := newJob(t, top, top)
	j.publish("c.1", "older")
	j.publish("c.2", "old")
	next, again := partial.Name("41", "c.3"), partial.Name("41", "c.2")
	j.write(next, "half")
	j.write(again, "half")
	must(t, j.Close(false))

	j.expect(Options{}, ".", map[string]Status{"c.1": Complete, "c.2": Complete, again: Incomplete, "c.3": Incomplete})
	j.expect(Options{}, "c.2", map[string]Status{"c.2": Complete})
	if f := j.expect(Options{}, "c.3", map[string]Status{"c.3": Incomplete})["c.3"]; !strings.Contains(f.Reason, next) {
		t.Errorf("%q does not say where the bytes are", f.Reason)
	}
	if _, files, err := Latest("*", []string{top}, Options{}); err != nil || len(files) != 1 || filepath.Base(files[0].Path) != "c.2" {
		t.Errorf("the latest is %+v, %v", files, err)
	}
}

// The checksum does not cover a header, so it cannot outweigh a record made after publishing.
func TestAWriteAfterPublishingCounts(t *testing.T) {
	top := t.TempDir()
	j := newJob(t, top, top)
	j.publish("c", "same")
	j.write("c", "same")
	j.expect(Options{}, "c", map[string]Status{"c": Incomplete})
}

func TestAFileReplacedDuringTheCheckIsNotCorrupt(t *testing.T) {
	top := t.TempDir()
	j := newJob(t, top, top)
	j.publish("c", "first")
	j.publish("d", "first")
	c, err := newChecker(Options{})
	must(t, err)
	found, _, err := c.find([]string{top})
	must(t, err)
	j.publish("c", "other")
	must(t, os.Remove(j.path("d")))
	for i, want := range []Status{Complete, ""} {
		if f, err := c.conclude(found[i], &meter{}); err != nil || f.Status != want {
			t.Errorf("got %+v, %v; want %q", f, err, want)
		}
	}
}

func TestProgressReachesTheTotal(t *testing.T) {
	top := t.TempDir()
	j := newJob(t, top, top)
	j.publish("c", strings.Repeat("x", 3<<20))
	j.publish("d", "small")
	var mu sync.Mutex
	var most, all int64
	j.expect(Options{Progress: func(done, total int64) {
		mu.Lock()
		defer mu.Unlock()
		most, all = max(most, done), total
	}}, ".", map[string]Status{"c": Complete, "d": Complete})
	if most != 3<<20+5 || all != most {
		t.Errorf("reached %d of %d", most, all)
	}
}
