package lustre_test

import (
	"fmt"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/backing/lustre"
)

func TestObjectsGrowWithTheFile(t *testing.T) {
	f := newFake(t)
	file := create(t, f.mount(t, 0, lustre.Striping{Nodes: 9000}), "file", 0o600)
	ino := stat(f.root + "/user/file").Ino
	for _, c := range []struct{ size, objects int }{{3, 0}, {mib, 1}, {5 * mib, 4}, {20 * mib, 16}, {200 * mib, 64}, {100 * gib, 576}} {
		f.reach(ino, 0, uint64(c.size))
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
	whole := must(d.Stat("file"))
	for _, st := range []unix.Stat_t{byName, open} {
		if st.Ino != whole.Ino || st.Dev != whole.Dev || st.Mode != whole.Mode || st.Nlink != 1 {
			t.Errorf("identified %+v as %+v", whole, st)
		}
	}
	if err := file.Sync(); err != nil || whole.Size != 1 || f.spent() != (costs{mds: 2, glimpses: 16, syncs: 16}) {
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
