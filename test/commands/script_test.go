// Package commands tests mount, unmount, sync, run and clean as a user types them.
package commands

import (
	"errors"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/moby/sys/mountinfo"
	"github.com/rogpeppe/go-internal/testscript"

	"github.com/lexfs/lexfs/internal/jobtest"
)

func TestScripts(t *testing.T) {
	jobtest.NeedFUSE(t)
	binary := jobtest.Binary(t)
	testscript.Run(t, testscript.Params{
		Dir:      "testdata",
		Deadline: time.Now().Add(8 * time.Minute),
		Setup: func(env *testscript.Env) error {
			env.Setenv("GORACE", "atexit_sleep_ms=0")
			env.Setenv("LEXFS_MEMORY", "32M")
			bin := filepath.Join(env.WorkDir, ".bin")
			env.Setenv("PATH", bin+":"+env.Getenv("PATH"))
			env.Defer(func() {
				left, _ := mountinfo.GetMounts(mountinfo.PrefixFilter(env.WorkDir))
				for _, m := range left {
					jobtest.ForceUnmount(m.Mountpoint)
					t.Errorf("%s was left mounted", m.Mountpoint)
				}
			})
			return errors.Join(os.Mkdir(bin, 0o755), os.Symlink(binary, filepath.Join(bin, "lexfs")))
		},
		Condition: func(name string) (bool, error) {
			if name != "root" {
				return false, errors.New("unknown condition")
			}
			return os.Geteuid() == 0, nil
		},
		Cmds: map[string]func(*testscript.TestScript, bool, []string){
			// exits STATUS PROGRAM ARGS... expects that exit status.
			"exits": func(ts *testscript.TestScript, _ bool, args []string) {
				jobtest.Exits(ts, args[0], args[1], args[2:]...)
			},
			// mounted DIR... waits for the mounts to appear, or with ! to go.
			"mounted": func(ts *testscript.TestScript, gone bool, args []string) {
				deadline := time.Now().Add(time.Minute)
				for _, dir := range args {
					for jobtest.Mounted(ts.MkAbs(dir)) == gone {
						if time.Sleep(5 * time.Millisecond); time.Now().After(deadline) {
							ts.Fatalf("gave up waiting for %s", dir)
						}
					}
				}
			},
		},
	})
}
