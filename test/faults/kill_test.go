package faults

import (
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/lexfs/lexfs/internal/jobtest"
)

// The rule's two blocks, end to end, are its file.
const (
	blockRule = `[[array]]
blocks = "ckpt.{rank}"
file = "ckpt"
global = [1024, 512]
grid = [1, 2]
element = 1
order = "fortran"
rank_order = "fortran"
`
	blockSize = 1024 * 256
)

func withRule(t *testing.T, o jobtest.Options) jobtest.Options {
	name := filepath.Join(t.TempDir(), "rules.toml")
	must(t, os.WriteFile(name, []byte(blockRule), 0o644))
	o.Flags = append(o.Flags, "--rules", name)
	return o
}

func killAll(j *jobtest.Job) {
	for _, d := range j.Daemons {
		d.Signal(syscall.SIGKILL)
	}
	j.Wait()
}

func wantCheckpoint(t *testing.T, backing string, seeds ...int) {
	t.Helper()
	got, err := os.ReadFile(backing + "/ckpt")
	if !slices.ContainsFunc(seeds, func(seed int) bool { return slices.Equal(got, slices.Repeat(pattern(seed, 0, blockSize), 2)) }) {
		t.Errorf("the checkpoint's %d bytes are not one of generations %v (%v)", len(got), seeds, err)
	}
}

func TestSIGKILLAndRequeue(t *testing.T) {
	t.Parallel()
	t.Run("local", func(t *testing.T) { killAndRequeue(t, nil) })
	t.Run("over a network filesystem", func(t *testing.T) { killAndRequeue(t, jobtest.Gluster(t, 2)) })
}

func killAndRequeue(t *testing.T, backing []string) {
	o := withRule(t, options(2))
	o.Backing = backing
	j := jobtest.Start(t, o)
	r := newRank(t)
	r.store(j.Path(0, "ckpt.0"), 1, blockSize)
	r.store(j.Path(1, "ckpt.1"), 1, blockSize)
	r.store(j.Path(0, "synced"), 1, span)
	r.store(j.Path(0, "resumed"), 1, span)
	r.store(j.Path(0, "ckpt.0"), 2, blockSize)
	must(t, r.open(j.Path(1, "resumed")).write(1, span, 10), r.open(j.Path(1, "open")).write(1, 0, span))
	must(t, r.open(j.Path(1, "synced")).read(1, 0, span))
	wantExit(t, jobtest.Lexfs(t, "clean", j.Backing), 0, "is running", "nothing to remove")
	killAll(j)

	evidence := map[string]string{"resumed": "incomplete", "open": "incomplete"}
	visible := func() map[string]string { // the unfinished generation may be listed too
		found := suspects(t, j.Backing)
		maps.DeleteFunc(found, func(name, _ string) bool { return strings.HasPrefix(name, ".lexfs-") })
		return found
	}
	if found := visible(); !maps.Equal(found, evidence) {
		t.Errorf("check finds %v", found)
	}
	wantCheckpoint(t, j.Backing, 1)

	// The same id, the same mount points with the dead mounts still on them, and node 0 last.
	j.StartNode(1)
	jobtest.Eventually(t, "the dead mount to go", func() bool { return !jobtest.Mounted(j.Mounts[1]) })
	jobtest.ForceUnmount(j.Mounts[0])
	j.StartNode(0)
	j.AwaitMounts()
	newRank(t).store(j.Path(1, "open"), 3, span)
	j.Stop()
	delete(evidence, "open")
	if found := visible(); !maps.Equal(found, evidence) {
		t.Errorf("after the requeued job check finds %v", found)
	}

	wantExit(t, jobtest.Lexfs(t, "clean", j.Backing, "--dry-run"), 0, "would remove", ".lexfs-part.")
	wantExit(t, jobtest.Lexfs(t, "clean", j.Backing), 0, "removed", "resumed may be damaged")
	wantSuspects(t, j.Backing, evidence)
	must(t, os.Remove(j.Backing+"/resumed"))
	wantExit(t, jobtest.Lexfs(t, "clean", j.Backing), 0, "removed")
	wantNames(t, j.Backing, "ckpt ckpt.json open synced")
	wantCheckpoint(t, j.Backing, 1)
}

// Whenever the end comes, a file is whole or is named, and the checkpoint is one whole generation.
func TestSIGKILLAtAnyMoment(t *testing.T) {
	t.Parallel()
	seeds := uint64(6)
	if n, err := strconv.ParseUint(os.Getenv("LEXFS_TEST_KILLS"), 10, 64); err == nil {
		seeds = n
	}
	for seed := range seeds {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			j := jobtest.Start(t, withRule(t, options(2)))
			r := newRank(t)
			put := func(node int, name string, seed int, n int64) error {
				f, err := r.tryOpen(j.Path(node, name), os.O_WRONLY|os.O_CREATE|os.O_TRUNC)
				if err != nil {
					return err
				}
				return errors.Join(f.write(seed, 0, n), f.sync(), f.close())
			}
			step := 0
			advance := func() (err error) {
				if err = errors.Join(put(0, "ckpt.0", step, blockSize), put(1, "ckpt.1", step, blockSize), put(step%2, fmt.Sprint(step), step, span)); err == nil {
					step++
				}
				return err
			}
			must(t, advance())
			ended := later(func() (err error) {
				for err == nil {
					err = advance()
				}
				return err
			})
			time.Sleep(time.Duration(rand.New(rand.NewPCG(seed, 0)).IntN(200_000)) * time.Microsecond)
			killAll(j)
			t.Logf("the rank ended with: %v", <-ended)

			found := suspects(t, j.Backing)
			wantCheckpoint(t, j.Backing, step-1, step)
			for done := range step {
				wantBytes(t, fmt.Sprint(j.Backing, "/", done), done, span)
			}
			last := fmt.Sprint(step)
			if info, err := os.Stat(j.Backing + "/" + last); err == nil && info.Size() > 0 && found[last] == "" {
				wantBytes(t, j.Backing+"/"+last, step, span)
			}
			for name := range found {
				if name != last && !strings.HasPrefix(name, ".lexfs-") {
					t.Errorf("check blames %s, which is whole", name)
				}
			}
		})
	}
}
