package blocks

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/lexfs/lexfs/internal/checkpoint/model"
	"github.com/lexfs/lexfs/internal/jobtest"
)

func TestABlockCanBeSeenWhileItIsWritten(t *testing.T) {
	j := start(t, small(), jobtest.Options{})
	data, elsewhere := j.block(1, 0), j.at(1, "b.x.0")
	wantAbsent(t, elsewhere)
	f := j.open(j.path("x", 0), os.O_CREATE|os.O_EXCL|os.O_WRONLY)
	wantSize(t, elsewhere, 0)
	_, err := os.OpenFile(elsewhere, os.O_CREATE|os.O_EXCL|os.O_WRONLY, 0o644)
	wantErrno(t, err, syscall.EEXIST)

	j.writeAt(f, data[50:300], 50)
	wantSize(t, elsewhere, 300)
	wantBytes(t, elsewhere, slices.Concat(make([]byte, 50), data[50:300]))
	j.writeAt(f, data[:50], 0)
	must(t, f.Close())
	f = j.open(elsewhere, os.O_WRONLY|os.O_APPEND)
	for piece := range slices.Chunk(data[300:], 999) {
		_, err = f.Write(piece)
		must(t, err)
	}
	must(t, f.Close())
	wantBytes(t, j.path("x", 0), data)
	wantListing(t, j.Mounts[1], "b.x.0")
	wantAbsent(t, j.path("x", 1))

	j.write("x", 1, 1, 2, 3)
	j.wantPublished("x", 1)
	wantListing(t, j.Mounts[0], "b.x.0", "b.x.1", "b.x.2", "b.x.3", "x.lat", "x.lat.json")

	f = j.open(j.path("x", 1), os.O_RDONLY)
	j.write("x", 2, 0, 1, 2, 3)
	got := make([]byte, len(j.block(1, 1)))
	if _, err := f.Read(got); err != nil || !slices.Equal(got, j.block(1, 1)) {
		t.Errorf("a reader lost the dump that it opened, with error %v", err)
	}
}

func TestGhostSitesAreNotMadeUp(t *testing.T) {
	rule := small()
	rule.Halo = []int{1, 1, 0}
	j := start(t, rule, jobtest.Options{})
	j.write("x", 1, 0)
	_, err := os.ReadFile(j.path("x", 0))
	wantErrno(t, err, syscall.ENODATA)
	must(t, os.Rename(j.path("x", 0), j.path("y", 0)))
	j.write("y", 1, 1, 2, 3)
	wantBytes(t, j.path("y", 0), j.block(1, 0))
}

func TestListingsKeepZerosAndFollowDirectories(t *testing.T) {
	rule := model.Plain(8, []int{6}, 2)
	rule.Naming = "step{step}/r{rank}"
	j := job{startWith(t, rule.Text(), jobtest.Options{}), t, rule}
	must(t, os.Mkdir(j.at(0, "step5"), 0o755))
	for rank := range 2 {
		must(t, os.WriteFile(j.at(rank, fmt.Sprintf("step5/r%04d", rank)), j.block(1, rank), 0o644))
		wantListing(t, j.at(0, "step5"), []string{"r0000", "r0001"}[:rank+1]...)
	}
	wantBytes(t, j.at(0, "step5/r1"), j.block(1, 1))
	must(t, os.RemoveAll(j.at(1, "step5")))
	wantListing(t, j.at(0, "g"))
}

func TestDeleting(t *testing.T) {
	j := start(t, small(), jobtest.Options{})
	for _, step := range []string{"all", "some", "file", "replaced", "safe"} {
		j.write(step, 1, 0, 1, 2, 3)
	}
	j.remove("all", 2, 0, 1)
	wantAbsent(t, j.path("all", 0))
	wantErrno(t, syscall.Unlink(j.path("all", 0)), syscall.ENOENT)
	wantBytes(t, j.path("all", 3), j.block(1, 3))
	j.remove("all", 3)

	j.remove("some", 1)

	must(t, os.Remove(j.at(0, "file.lat")))
	wantAbsent(t, j.path("file", 1))

	// Each block is deleted just before it is written again, and the old dump lasts until the new is whole.
	for rank := range 4 {
		j.remove("replaced", rank)
		j.wantPublished("replaced", 1)
		j.write("replaced", 2, rank)
	}
	j.wantPublished("replaced", 2)
	wantBytes(t, j.path("replaced", 0), j.block(2, 0))

	// A code that clears up after a dump that went wrong does not take the last good one with it.
	for rank := range 4 {
		must(t, os.WriteFile(j.path("safe", rank), []byte("short"), 0o644))
	}
	j.remove("safe", 0, 1, 2, 3)
	wantAbsent(t, j.path("safe", 0))

	j.Stop()
	j.wantLogged("some.lat was kept")
	j.wantPublished("safe", 1)
	wantListing(t, j.Backing, "some.lat", "some.lat.json", "replaced.lat", "replaced.lat.json", "safe.lat", "safe.lat.json")
}

func TestWritingUnderATemporaryName(t *testing.T) {
	j := start(t, small(), jobtest.Options{})
	for name, temporary := range map[string]string{"ordinary": "b.x.%d.tmp", "block": "b.new.%d"} {
		var ranks sync.WaitGroup
		for rank := range 4 {
			ranks.Go(func() {
				for dump := range 3 {
					path := j.at(rank, fmt.Sprintf(temporary, rank))
					if err := os.WriteFile(path, j.block(dump, rank), 0o644); err != nil {
						t.Error(err)
					}
					if err := os.Rename(path, j.path(name, rank)); err != nil {
						t.Error(err)
					}
				}
			})
		}
		ranks.Wait()
		j.wantPublished(name, 2)
	}
	j.Stop()
	wantListing(t, j.Backing, "ordinary.lat", "ordinary.lat.json", "block.lat", "block.lat.json")
}

func TestRenaming(t *testing.T) {
	j := start(t, small(), jobtest.Options{})
	j.write("now", 1, 0, 1, 2, 3)
	for rank := range 4 {
		j.wantPublished("now", 1)
		must(t, os.Rename(j.path("now", rank), j.path("old", rank)))
	}
	wantAbsent(t, j.final("now"))
	j.wantPublished("old", 1)

	j.write("older", 2, 0, 1, 2, 3)
	must(t, os.Rename(j.at(0, "old.lat"), j.at(0, "older.lat")))
	j.wantPublished("older", 1)
	wantAbsent(t, j.final("old")+".json")

	must(t, os.Rename(j.path("older", 2), j.at(2, "copy")))
	wantBytes(t, filepath.Join(j.Backing, "copy"), j.block(1, 2))
	wantAbsent(t, j.path("older", 2))

	wantErrno(t, os.Rename(j.at(0, "copy"), j.path("wrong", 0)), syscall.EINVAL)
	wantBytes(t, j.at(0, "copy"), j.block(1, 2))
	j.wantFailure("keeps its own name")
}

func TestADirectoryMovesOnlyWithFinishedCheckpoints(t *testing.T) {
	rule := model.Plain(8, []int{6}, 2)
	rule.Naming = "{step}/r{rank}"
	j := job{startWith(t, strings.Replace(rule.Text(), "g/{step}.lat", "{step}/all.lat", 1), jobtest.Options{Flags: []string{"--drain", "background"}}), t, rule}
	must(t, os.Mkdir(j.at(0, "tmp"), 0o755))
	must(t, os.WriteFile(j.at(0, "tmp/r0"), j.block(1, 0), 0o644))
	wantErrno(t, os.Rename(j.at(0, "tmp"), j.at(0, "5")), syscall.EBUSY)
	must(t, os.WriteFile(j.at(1, "tmp/r1"), j.block(1, 1), 0o644))
	must(t, os.Rename(j.at(0, "tmp"), j.at(0, "5")))
	wantFile(t, filepath.Join(j.Backing, "5/all.lat"), nil, rule.Payload(1), 8)
	wantBytes(t, j.at(1, "5/r0"), j.block(1, 0))
}

func TestADescriptionGoesBeforeItsFileChanges(t *testing.T) {
	j := start(t, small(), jobtest.Options{})
	for step, change := range map[string]func(path string) error{
		"write": func(path string) error {
			f := j.open(path, os.O_RDWR)
			j.wantPublished("write", 1)
			j.writeAt(f, []byte{1}, 5)
			return f.Close()
		},
		"rewrite":  func(path string) error { return os.WriteFile(path, j.rule.Payload(2), 0o644) },
		"truncate": func(path string) error { return os.Truncate(path, 24) },
		"replace": func(path string) error {
			must(t, os.WriteFile(path+".tmp", j.rule.Payload(2), 0o644))
			return os.Rename(path+".tmp", path)
		},
	} {
		j.write(step, 1, 0, 1, 2, 3)
		must(t, change(j.at(1, step+".lat")))
		wantAbsent(t, j.final(step)+".json")
	}
	wantBytes(t, j.path("replace", 1), j.block(2, 1))
}

func TestRestartingFromOldPerRankFiles(t *testing.T) {
	j := start(t, small(), jobtest.Options{})
	for rank := range 4 {
		must(t, os.WriteFile(filepath.Join(j.Backing, fmt.Sprint("b.x.", rank)), j.block(1, rank), 0o644))
	}
	must(t, os.WriteFile(filepath.Join(j.Backing, "b.x.9"), []byte("of a larger run"), 0o644))
	wantBytes(t, j.path("x", 9), []byte("of a larger run"))
	j.remove("x", 9)
	for rank := range 4 {
		wantSize(t, j.path("x", rank), len(j.block(1, rank)))
		wantBytes(t, j.path("x", rank), j.block(1, rank))
	}

	// The old files last until the checkpoint that was written over them is published.
	j.write("x", 2, 0, 1, 2)
	wantBytes(t, filepath.Join(j.Backing, "b.x.2"), j.block(1, 2))
	j.write("x", 2, 3)
	j.Stop()
	wantListing(t, j.Backing, "x.lat", "x.lat.json")

	j = start(t, small(), jobtest.Options{Backing: []string{j.Backing}})
	wantBytes(t, j.path("x", 2), j.block(2, 2))
	must(t, os.WriteFile(filepath.Join(j.Backing, "b.x.1"), j.block(1, 1), 0o644))
	if _, err := os.ReadFile(j.path("x", 1)); err == nil {
		t.Error("a block was read although it could mean two things")
	}
	j.remove("x", 1)
	j.wantPublished("x", 2)
	j.Stop()
	j.wantLogged("both b.x.1 and x.lat exist")
	if strings.Contains(logs(j.Job), "only some blocks") {
		t.Error("a read that lexfs refused was blamed on the rule")
	}
}

func TestOverANetworkFilesystem(t *testing.T) {
	clients := jobtest.Gluster(t, 3)
	rule := model.Plain(576, []int{8, 8, 16}, 2, 2, 1)
	rule.Offset = 11
	j := start(t, rule, jobtest.Options{Backing: clients, Flags: []string{"--extent", "64KiB"}})
	for dump := range 3 {
		j.write("x", dump, 0, 1, 2, 3)
		for rank := range 4 {
			wantBytes(t, j.at(rank+1, fmt.Sprint("b.x.", rank)), j.block(dump, rank))
		}
	}
	j.Stop()
	j.wantPublished("x", 2)
}
