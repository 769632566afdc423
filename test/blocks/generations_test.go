package blocks

import (
	"bytes"
	"os"
	"os/exec"
	"slices"
	"sync"
	"syscall"
	"testing"

	"github.com/lexfs/lexfs/internal/jobtest"
)

func TestOneRankWholeDumpsAhead(t *testing.T) {
	j := start(t, small(), jobtest.Options{Nodes: 3})
	for dump := 1; dump <= 3; dump++ {
		j.write("x", dump, 1)
	}
	wantAbsent(t, j.final("x"))
	for dump := 1; dump <= 3; dump++ {
		j.write("x", dump, 0, 2, 3)
		j.wantPublished("x", dump)
		wantBytes(t, j.path("x", 0), j.block(dump, 0))
		wantBytes(t, j.path("x", 1), j.block(3, 1))
	}
	j.Stop()
	wantListing(t, j.Backing, "x.lat", "x.lat.json")
}

func TestFreeRunningRanksPublishWholeDumpsInOrder(t *testing.T) {
	for _, drain := range []string{"close", "background"} {
		t.Run(drain, func(t *testing.T) {
			const dumps = 12
			j := start(t, small(), jobtest.Options{Nodes: 3, Flags: []string{"--drain", drain, "--extent", "4096"}})
			var payloads [][]byte
			for dump := range dumps {
				payloads = append(payloads, j.rule.Payload(uint64(dump)))
			}
			var ranks sync.WaitGroup
			for rank := range 4 {
				ranks.Go(func() {
					latest := 0
					for dump := range dumps {
						if err := os.WriteFile(j.path("x", rank), j.block(dump, rank), 0o644); err != nil {
							t.Error(err)
						}
						if got, err := os.ReadFile(j.final("x")); err == nil {
							seen := slices.IndexFunc(payloads, func(p []byte) bool { return bytes.Equal(p, got) })
							if seen < latest {
								t.Errorf("dump %d was published after dump %d, where -1 is a mixture", seen, latest)
							}
							latest = seen
						}
					}
				})
			}
			ranks.Wait()
			wantBytes(t, j.at(1, "x.lat"), payloads[dumps-1])
			j.write("y", 1, 0, 1, 2, 3)
			if r := jobtest.Lexfs(t, "sync", j.Mounts[0]); r.Code != 0 {
				t.Fatal(r.Stderr)
			}
			j.wantPublished("y", 1)
			j.write("z", 1, 0, 1, 2, 3)
			j.Stop()
			j.wantPublished("x", dumps-1)
			j.wantPublished("z", 1)
		})
	}
}

func TestASharedFileKeepsEachRanksGenerations(t *testing.T) {
	rule := small()
	rule.Naming = "all.{step}"
	j := start(t, rule, jobtest.Options{})
	whole := func(dump int) []byte {
		return slices.Concat(j.block(dump, 0), j.block(dump, 1), j.block(dump, 2), j.block(dump, 3))
	}
	write := func(dump, flags int, ranks ...int) {
		for _, rank := range ranks {
			f, off := j.open(j.at(rank, "all.x"), os.O_CREATE|os.O_WRONLY|flags), 0
			for before := range rank {
				off += len(j.block(dump, before))
			}
			j.writeAt(f, j.block(dump, rank), off)
			must(t, f.Close())
		}
	}
	write(1, os.O_TRUNC, 0)
	write(1, 0, 1)
	wantBytes(t, j.at(0, "all.x"), slices.Concat(j.block(1, 0), j.block(1, 1)))
	write(2, os.O_TRUNC, 0)
	write(1, 0, 3, 2)
	j.wantPublished("x", 1)
	write(2, 0, 1, 2, 3)
	j.wantPublished("x", 2)
	wantBytes(t, j.at(1, "all.x"), whole(2))
	wantListing(t, j.Mounts[0], "all.x", "x.lat", "x.lat.json")
	must(t, os.Remove(j.at(0, "all.x")))
	wantListing(t, j.Mounts[1])
}

func TestOpeningAndClosingBeginNothing(t *testing.T) {
	j := start(t, small(), jobtest.Options{})
	j.write("x", 1, 1, 2, 3)
	data := j.block(1, 0)
	f := j.open(j.path("x", 0), os.O_CREATE|os.O_WRONLY)
	must(t, f.Truncate(int64(len(data))))
	must(t, syscall.Fallocate(int(f.Fd()), 0, 0, int64(len(data))))
	j.writeAt(f, data[:100], 0)
	must(t, exec.Command("true").Run()) // the child closes its copy
	wantAbsent(t, j.final("x"))
	j.writeAt(f, data[100:200], 100)
	must(t, f.Close())
	f = j.open(j.at(1, "b.x.0"), os.O_WRONLY)
	j.writeAt(f, data[150:], 150)
	must(t, f.Sync())
	wantAbsent(t, j.final("x"))
	must(t, f.Close())
	j.wantPublished("x", 1)

	f = j.open(j.path("x", 0), os.O_CREATE|os.O_RDWR)
	got := make([]byte, len(data))
	if _, err := f.Read(got); err != nil || !bytes.Equal(got, data) {
		t.Errorf("read-write: wrong bytes, with error %v", err)
	}
	must(t, f.Close())
	must(t, j.open(j.path("probe", 0), os.O_CREATE|os.O_RDWR).Close())
	j.Stop()
	wantListing(t, j.Backing, "x.lat", "x.lat.json")
}
