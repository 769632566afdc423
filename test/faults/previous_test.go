package faults

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"sync/atomic"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/jobtest"
)

// Each lookup of the file's name in the backing fails in turn, while the file is being emptied.
func TestAPassingErrorNeverCostsThePreviousDump(t *testing.T) {
	t.Parallel()
	backing, rules := newFlaky(t), filepath.Join(t.TempDir(), "rules.toml")
	must(t, os.WriteFile(rules, []byte(`keep_previous = ["*.bin"]`), 0o644))
	o := options(1, "--rules", rules)
	o.Backing = []string{backing.mount}
	j, r, dump := jobtest.Start(t, o), newRank(t), pattern(1, 0, 100)
	for _, way := range []string{"ftruncate", "O_TRUNC"} {
		for failing, reached := int32(1), true; reached; failing++ {
			name := fmt.Sprint(way, failing, ".bin")
			stored := filepath.Join(backing.under, name)
			must(t, os.WriteFile(stored, dump, 0o644))
			var f file
			var err error
			if way == "ftruncate" {
				f = r.open(j.Path(0, name))
			}
			var lookups atomic.Int32
			backing.lookup.Store(new(func(at string) syscall.Errno {
				if at == name && lookups.Add(1) == failing {
					return unix.ENOMEM // after any other error the kernel would ask again
				}
				return 0
			}))
			if way == "ftruncate" {
				err = f.truncate(0)
			} else {
				f, err = r.tryOpen(j.Path(0, name), os.O_WRONLY|os.O_TRUNC)
			}
			backing.lookup.Store(nil)
			_ = f.close() // the open may have failed, or the error may have stuck
			reached = lookups.Load() >= failing

			left, _ := os.ReadFile(stored)
			kept, _ := os.ReadFile(stored + ".prev")
			if !bytes.Equal(kept, dump) && (err == nil || !bytes.Equal(left, dump)) {
				t.Errorf("%s was not kept, and has %d bytes; the call gave %v", name, len(left), err)
			}
			if !reached && (failing == 1 || err != nil) {
				t.Errorf("%s met no fault, and gave %v", name, err)
			}
		}
	}
	r.exit(0)
	wantExit(t, j.End()[0], 1, "could not be kept")
}
