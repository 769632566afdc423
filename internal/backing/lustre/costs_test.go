package lustre_test

import (
	"errors"
	"fmt"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/backing/lustre"
	"github.com/lexfs/lexfs/layout"
	"github.com/lexfs/lexfs/shuffle"
)

func TestObjectsGrowWithTheFile(t *testing.T) {
	f := newFake(t)
	file := create(t, f.mount(t, 0, lustre.Striping{Nodes: 9000}), "file", 0o600)
	ino := stat(f.root + "/user/file").Ino
	for _, c := range []struct{ size, objects int }{{3, 0}, {mib, 1}, {5 * mib, 4}, {20 * mib, 16}, {200 * mib, 64}, {100 * gib, 576}} {
		f.reach(ino, 0, uint64(c.size))
		f.dropLocks()
		must(file.Stat())
		if got := f.spent().glimpses; got != c.objects {
			t.Errorf("a file of %d bytes has %d objects, want %d", c.size, got, c.objects)
		}
	}
}

func TestOnlyASizeCostsGlimpses(t *testing.T) {
	f := newFake(t)
	f.plant("user", body(mib, 16, ""))
	d := f.mount(t, 0, lustre.Striping{Nodes: 4})
	file := create(t, d, "file", 0o600)
	file.DropCache()
	file.Components()
	byName, open := must(d.Identify("file")), must(file.Identify())
	if spent := f.spent(); spent.glimpses != 0 || spent.syncs != 0 {
		t.Errorf("opening, writing and identifying a file cost %+v", spent)
	}
	f.dropLocks()
	whole := must(d.Stat("file"))
	for _, st := range []unix.Stat_t{byName, open} {
		if st.Ino != whole.Ino || st.Dev != whole.Dev || st.Mode != whole.Mode || st.Nlink != 1 {
			t.Errorf("identified %+v as %+v", whole, st)
		}
	}
	if err := file.Sync(); err != nil || whole.Size != 1 || f.spent() != (costs{mds: 1, lookups: 1, glimpses: 16, syncs: 16}) {
		t.Errorf("a stat and a sync should each visit all 16 objects: size %d, %v", whole.Size, err)
	}
}

func TestADirectorysLayoutIsReadOnce(t *testing.T) {
	const files = 20
	f := newFake(t)
	d := f.mount(t, 0, lustre.Striping{Nodes: 4})
	lustre.TrustDefaultsFor(t, time.Hour)
	f.spent()
	for i := range files {
		create(t, d, fmt.Sprint(i), 0o600)
	}
	if got := f.spent().mds; got != 2*files+1 {
		t.Errorf("%d requests to the MDS, want an open and a layout for each file, and the directory's layout", got)
	}
	other := f.mount(t, 1, lustre.Striping{Nodes: 4})
	f.spent()
	must(other.Open("0", unix.O_WRONLY, 0)).Close()
	if got := f.spent().mds; got != 1 {
		t.Errorf("opening a file that exists cost %d requests", got)
	}
}

const smallExtent = 64 * kib

// wideJob gives a new file one object for its first extent, and then one for each node.
func wideJob(t *testing.T, nodes int) (*fake, []node) {
	f := newFake(t)
	f.plant(".", body(mib, 1, ""))
	lustre.TrustDefaultsFor(t, time.Hour)
	job := f.startJob(t, lustre.Striping{Nodes: nodes, Extent: smallExtent, Count: nodes})
	f.spent()
	return f, job
}

// open makes the calls that the mount makes for an open.
func (n node) open(name string, flags int) *shuffle.Handle {
	_, _ = n.Stat(name) // it may be absent
	h := must(n.Open(name, flags, 0o600, shuffle.OpenOptions{}))
	must(h.Stat())
	return h
}

// writeShared has the first rank on each node write an extent, and all then sync and close, one after another.
func writeShared(job []node, ranksEach int) (err error) {
	var handles []*shuffle.Handle
	for i := range len(job) * ranksEach {
		handles = append(handles, job[i%len(job)].open("file", unix.O_WRONLY|unix.O_CREAT))
	}
	for i, h := range handles[:len(job)] {
		err = errors.Join(err, h.Write(layout.Identity, int64(i+1)*smallExtent, make([]byte, smallExtent)))
	}
	for _, step := range []func(*shuffle.Handle) error{(*shuffle.Handle).Sync, (*shuffle.Handle).Release} {
		for _, h := range handles {
			err = errors.Join(err, step(h))
		}
	}
	return err
}

func TestRequestsGrowWithObjectsPlusNodes(t *testing.T) {
	for _, nodes := range []int{4, 16} {
		var spent [2]costs
		for i, ranksEach := range []int{1, 4} {
			f, job := wideJob(t, nodes)
			if err := writeShared(job, ranksEach); err != nil || f.atRisk() > 0 {
				t.Fatalf("%d things are not durable: %v", f.atRisk(), err)
			}
			spent[i] = f.spent()
			f.dropLocks()
			for i := range nodes * ranksEach {
				defer job[i%nodes].open("file", unix.O_RDONLY).Release() //nolint:errcheck // it has only read
			}
			objects, reading := nodes+1, f.spent()
			t.Logf("%d nodes of %d ranks, %d objects: writing %+v, reading %+v", nodes, ranksEach, objects, spent[i], reading)
			if spent[i].glimpses > objects+nodes || spent[i].syncs > objects || reading.glimpses > 2*objects {
				t.Error("too many requests to the objects")
			}
		}
		if spent[1].mds > spent[0].mds {
			t.Errorf("further ranks asked more of the MDS than their lookups: %+v", spent)
		}
	}
}

func TestEveryOwnersErrorReachesTheSync(t *testing.T) {
	const nodes = 3
	for failing := range nodes {
		f, job := wideJob(t, nodes)
		f.lose[failing] = unix.ENOSPC
		if err := writeShared(job, 1); !errors.Is(err, unix.ENOSPC) {
			t.Errorf("node %d could not write back, and the ranks were told: %v", failing, err)
		}
	}
}

func TestASmallFileAsksLittleOfTheMDS(t *testing.T) {
	const files = 20
	f := newFake(t)
	lustre.TrustDefaultsFor(t, time.Hour)
	job := f.startJob(t, lustre.Striping{Nodes: 4, Extent: 4 * mib})
	f.spent()
	for i := range files {
		h := job[0].open(fmt.Sprint(i), unix.O_WRONLY|unix.O_CREAT|unix.O_TRUNC)
		if err := errors.Join(h.Write(layout.Identity, 0, []byte("small")), h.Release()); err != nil {
			t.Fatal(err)
		}
	}
	if err := job[0].SyncAll(); err != nil || f.atRisk() > 0 {
		t.Fatalf("%d things are not durable: %v", f.atRisk(), err)
	}
	// A lookup by the writer and one for the journal; then an open, a layout and a sync.
	spent := f.spent()
	if t.Logf("%+v", spent); spent.lookups > 2*files || spent.mds > 3*files+1 || spent.glimpses+spent.syncs > 0 {
		t.Error("want 5 requests for each file, and none to an OST")
	}
}
