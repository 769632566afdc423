package state

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/backing"
	"github.com/lexfs/lexfs/internal/checkpoint/partial"
)

func must(t testing.TB, errs ...error) {
	t.Helper()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
}

// bench is a backing directory with one node of one attempt.
type bench struct {
	*Journal
	t   *testing.T
	dir string
}

func open(t *testing.T, dir, job string, fault backing.Fault) bench {
	t.Helper()
	top, err := backing.OpenDir(dir, backing.Options{Fault: fault})
	must(t, err)
	ev, err := RecordsIn(top)
	must(t, err)
	a, err := Begin(top, job)
	must(t, err)
	j, err := a.OpenJournal(top, 0)
	must(t, err)
	j.Inherit(ev.Damage())
	t.Cleanup(func() { j.renewal.Stop(); _, _, _ = j.release(), a.Close(), top.Close() })
	return bench{j, t, dir}
}

func (b bench) create(name string) (ino uint64) {
	b.t.Helper()
	must(b.t, os.WriteFile(filepath.Join(b.dir, name), []byte("data"), 0o644))
	id, err := identify(filepath.Join(b.dir, name))
	must(b.t, err)
	return id.ino
}

// become rewrites the journal as another process's.
func (b bench) become(change func(*Process)) {
	change(&b.header.Writer)
	must(b.t, b.rewrite(encodeJournal(b.header, b.ledger), 0))
}

func (b bench) crash() {
	b.become(func(p *Process) { p.Start = "earlier" })
	must(b.t, b.release())
}

func (b bench) end() {
	must(b.t, b.Close(false))
	b.attempt.Remove()
}

// verdicts maps each visible file that has a record to its kind.
func verdicts(t *testing.T, dir string) map[string]Kind {
	t.Helper()
	ev, err := Records(dir)
	must(t, err)
	if ev.Unreadable != nil {
		t.Errorf("unreadable: %q", ev.Unreadable)
	}
	found := map[string]Kind{}
	for _, name := range list(t, dir) {
		if r, ok := ev.Of(filepath.Join(dir, name)); ok {
			found[name] = r.Kind
		}
	}
	return found
}

func expect(t *testing.T, dir string, want map[string]Kind) {
	t.Helper()
	if got := verdicts(t, dir); !maps.Equal(got, want) {
		t.Errorf("records are %v, want %v", got, want)
	}
}

func list(t *testing.T, dir string) (names []string) {
	t.Helper()
	entries, err := os.ReadDir(dir)
	must(t, err)
	for _, e := range entries {
		names = append(names, e.Name())
	}
	return names
}

func TestRecordsFollowTheFile(t *testing.T) {
	const odd = "a \"b\"\n\xff%s"
	b := open(t, t.TempDir(), "j", nil)
	for id, name := range []string{"synced", odd, "failed", "cut", "moved", "replaced"} {
		must(t, b.Begin(uint64(id), name, b.create(name)))
	}
	must(t, b.End(0), b.Fail(2, "failed", b.create("failed"), "no space"), b.Interrupt(3, "cut", b.create("cut"), false), b.End(3))
	must(t, os.Rename(b.dir+"/moved", b.dir+"/elsewhere"), os.Remove(b.dir+"/replaced"))
	time.Sleep(20 * time.Millisecond) // birth times move in ticks
	b.create("replaced")
	want := map[string]Kind{odd: InFlight, "failed": Failed, "cut": Interrupted, "elsewhere": InFlight}
	if got := verdicts(t, b.dir); !b.births && got["replaced"] != 0 {
		want["replaced"] = InFlight // its inode was reused, and nothing tells the two apart
	}
	expect(t, b.dir, want)

	must(t, b.Forgive())
	delete(want, "cut")
	b.end()
	expect(t, b.dir, want)
}

func TestRecordsSurviveACopy(t *testing.T) {
	b := open(t, t.TempDir(), "j", nil)
	must(t, b.Begin(1, "f", b.create("f")))
	b.create("g")
	b.crash()
	other := t.TempDir()
	must(t, os.CopyFS(other, os.DirFS(b.dir)))
	expect(t, other, map[string]Kind{"f": InFlight})
}

func TestALaterAttemptRemovesOnlyItsOwn(t *testing.T) {
	first := open(t, t.TempDir(), "j", nil)
	kept, redone := first.create("kept"), first.create("redone")
	must(t, first.Begin(1, "kept", kept), first.Begin(2, "redone", redone))
	first.become(func(p *Process) { p.Kernel = "another" }) // too lately to be known dead

	second := open(t, first.dir, "j", nil)
	must(t, second.Begin(1, "kept", kept), second.End(1)) // writing more does not repair it
	must(t, second.Emptied(redone), second.Begin(2, "redone", redone))
	expect(t, first.dir, map[string]Kind{"kept": InFlight, "redone": InFlight})
	must(t, second.End(2))
	second.end()
	expect(t, first.dir, map[string]Kind{"kept": InFlight})
	if got := list(t, first.dir+"/.lexfs-j"); !slices.Equal(got, []string{first.attempt.Name}) {
		t.Errorf("attempts left: %q", got)
	}
}

func TestJournalStaysSmallAndLeavesNothing(t *testing.T) {
	b := open(t, t.TempDir(), "j", nil)
	ino := b.create("held")
	must(t, b.Begin(0, "held", ino))
	long := strings.Repeat("x", 20000)
	for id := range uint64(200) {
		must(t, b.Begin(id+1, long, 1), b.End(id+1))
	}
	if st, err := b.file.Stat(); err != nil || st.Size > 2*slack {
		t.Errorf("the journal has %d bytes (%v)", st.Size, err)
	}
	expect(t, b.dir, map[string]Kind{"held": InFlight})
	must(t, b.End(0), b.Begin(9, partial.Name("j", "deleted"), 2))
	b.end()
	if got := list(t, b.dir); !slices.Equal(got, []string{"held"}) {
		t.Errorf("left: %q", got)
	}
}

func TestCallersShareAWrite(t *testing.T) {
	const callers = 50
	var writes atomic.Int32
	var held atomic.Pointer[Journal]
	b := open(t, t.TempDir(), "j", func(op backing.Op, _ string) error {
		if j := held.Load(); j != nil && op == backing.OpWrite {
			writes.Add(1)
			for queued := uint64(0); queued < callers; time.Sleep(time.Millisecond) {
				j.mu.Lock()
				queued = j.queued
				j.mu.Unlock()
			}
		}
		return nil
	})
	held.Store(b.Journal)
	var all sync.WaitGroup
	for id := range uint64(callers) {
		name := fmt.Sprint(id)
		ino := b.create(name)
		all.Go(func() {
			if err := b.Begin(id, name, ino); err != nil {
				t.Error(err)
			}
		})
	}
	all.Wait()
	if n := len(verdicts(t, b.dir)); n != callers || writes.Load() > 2 {
		t.Errorf("%d records took %d writes", n, writes.Load())
	}
}

func TestAFailedWriteIsNeverTakenForDone(t *testing.T) {
	var full atomic.Bool
	b := open(t, t.TempDir(), "j", func(op backing.Op, _ string) error {
		if op == backing.OpWrite && full.Load() {
			return unix.ENOSPC
		}
		return nil
	})
	ino := b.create("f")
	full.Store(true)
	for range 2 {
		if err := b.Begin(1, "f", ino); !errors.Is(err, unix.ENOSPC) {
			t.Fatalf("Begin on a full filesystem: %v", err)
		}
	}
	full.Store(false)
	must(t, b.Begin(1, "f", ino))
	expect(t, b.dir, map[string]Kind{"f": InFlight})
}

func TestLivenessOnAnotherMachine(t *testing.T) {
	b := open(t, t.TempDir(), "j", nil)
	b.become(func(p *Process) { p.Kernel = "another" })
	journal, old := filepath.Join(b.attempt.Path(), b.name()), time.Now().Add(-2*lease)
	check := func(when string, want bool) {
		t.Helper()
		if got := b.attempt.read().live; got != want {
			t.Errorf("%s: live is %v", when, got)
		}
	}
	must(t, os.Chtimes(journal, old, old))
	check("suspended, with its lock", true)
	must(t, unix.Flock(int(b.lock.Fd()), unix.LOCK_UN))
	check("no lock and no lease", false)
	b.renew()
	check("renewed, where locks are local", true)

	b.become(func(p *Process) { p.Kernel = self().boot() + " another" })
	check("in a container here", true)
	must(t, b.release())
	check("killed in a container here", false)
}

func TestStateMustBePrivate(t *testing.T) {
	for name, plant := range map[string]func(dir string) error{
		"open to others": func(dir string) error { return errors.Join(os.Mkdir(dir, 0o700), os.Chmod(dir, 0o770)) },
		"a link":         func(dir string) error { return os.Symlink(t.TempDir(), dir) },
		"a file":         func(dir string) error { return os.WriteFile(dir, nil, 0o600) },
	} {
		top, err := backing.OpenDir(t.TempDir(), backing.Options{})
		must(t, err, plant(top.Path()+"/.lexfs-j"))
		_, beginErr := Begin(top, "j")
		_, joinErr := Attempts(top, "j")
		if !errors.Is(beginErr, ErrUntrusted) || !errors.Is(joinErr, ErrUntrusted) {
			t.Errorf("%s: %v; %v", name, beginErr, joinErr)
		}
		must(t, top.Close())
	}
}

func TestARendezvousServesOnlyItsJob(t *testing.T) {
	b := open(t, t.TempDir(), "j", nil)
	must(t, b.attempt.Publish(Rendezvous{Secret: []byte("s")}))
	if inv, ok := b.attempt.Rendezvous(); !ok || string(inv.Secret) != "s" {
		t.Fatalf("read back %+v", inv)
	}
	must(t, os.Rename(b.dir+"/.lexfs-j", b.dir+"/.lexfs-k"))
	attempts, err := Attempts(b.attempt.top, "k")
	must(t, err)
	defer attempts[0].Close()
	if _, ok := attempts[0].Rendezvous(); ok {
		t.Error("job k would join job j")
	}
}

func TestClean(t *testing.T) {
	dir := t.TempDir()
	must(t, os.MkdirAll(dir+"/sub/deep", 0o755), os.MkdirAll(dir+"/.lexfs-results/data", 0o700))
	live, dead, damaged := open(t, dir, "live", nil), open(t, dir+"/sub", "dead", nil), open(t, dir, "damaged", nil)
	livePart, orphan, deadPart := partial.Name("live", "sub/a"), partial.Name("unknown", "b"), partial.Name("dead", "deep/c")
	live.create(livePart)
	live.create(orphan)
	live.create(".lexfs-results/data/precious")
	must(t, dead.Begin(1, deadPart, dead.create(deadPart)), dead.attempt.Publish(Rendezvous{}))
	must(t, damaged.Begin(1, "f", damaged.create("f")), os.Rename(dir+"/f", dir+"/sub/deep/g"))
	dead.crash()
	damaged.crash()

	sweep := func(top string, dryRun bool, want ...string) {
		t.Helper()
		s, err := Clean(top, "", dryRun)
		must(t, err)
		if !slices.Equal(s.Removed, want) {
			t.Errorf("removed %q, want %q; kept %q", s.Removed, want, s.Kept)
		}
		for _, name := range want {
			if _, err := os.Lstat(name); (err == nil) != dryRun {
				t.Errorf("%s: %v", name, err)
			}
		}
	}
	sweep(dir, true, dir+"/sub/"+deadPart, dead.attempt.Path())
	sweep(dir+"/sub", false, dir+"/sub/"+deadPart, dead.attempt.Path()) // the live job's state is above
	sweep(dir, false)
	must(t, os.Remove(dir+"/sub/deep/g"))
	sweep(dir, false, damaged.attempt.Path())
	for _, name := range []string{livePart, orphan, ".lexfs-live", ".lexfs-results/data/precious"} {
		_, err := os.Lstat(filepath.Join(dir, name))
		must(t, err)
	}
}

func TestFormat1(t *testing.T) {
	text, err := os.ReadFile("testdata/journal1")
	must(t, err)
	h, l, err := parseJournal(text)
	must(t, err)
	want := []entry{
		{verbBegin, 2, 12, 1700000000000000000, "dir/in flight", ""},
		{verbFail, 3, 13, 0, "full", "no space left on device"},
		{verbInterrupt, 4, 14, 0, "log", ""},
	}
	if got := l.entries(); h.Node != 3 || !slices.Equal(got, want) {
		t.Errorf("node %d has %v", h.Node, got)
	}
	if _, _, err := parseJournal([]byte(`{"format":2}`)); err == nil {
		t.Error("a newer format was read")
	}
}

func FuzzJournal(f *testing.F) {
	f.Add("path", "cause", []byte("torn 1 2"))
	f.Add("\xff\n\"", "\x00 \\", []byte{0, 0})
	f.Fuzz(func(t *testing.T, name, cause string, torn []byte) {
		e := entry{verbFail, 1, 2, 3, name, cause}
		text := append(encodeJournal(header{Format: format}, newLedger()), torn...)
		if _, l, err := parseJournal(e.appendTo(append(text, 0))); err != nil || l.failed[1] != e {
			t.Errorf("read back %v, %v", l.failed, err)
		}
	})
}
