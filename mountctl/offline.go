package mountctl

import (
	"os"
	"path/filepath"
	"strconv"

	"github.com/rs/zerolog"

	"github.com/lexfs/lexfs/internal/exit"
	"github.com/lexfs/lexfs/internal/site"
	"github.com/lexfs/lexfs/internal/state"
)

// Clean is state.Clean for a directory that may still lie under a mount.
func Clean(dir, stateDir string, dryRun bool, log zerolog.Logger) (state.Sweep, error) {
	if mountpoint, ok := mountOf(resolve(dir)); ok {
		kept := state.Sweep{Removed: []string{}}
		if !site.Stale(mountpoint) {
			kept.Kept = []state.Kept{{Path: dir, Reason: "a running job is mounted over it; clean when that has ended, or from another machine"}}
			return kept, nil
		}
		if dryRun {
			kept.Removed, kept.Kept = []string{"the dead mount at " + mountpoint}, []state.Kept{{Path: dir, Reason: "it cannot be seen under that mount"}}
			return kept, nil
		}
	}
	if err := uncover("the backing directory", dir, log); err != nil {
		return state.Sweep{}, err
	}
	if stateDir != "" {
		if err := isDir("the state directory", stateDir); err != nil {
			return state.Sweep{}, err
		}
		stateDir = resolve(stateDir)
	}
	return state.Clean(resolve(dir), stateDir, dryRun)
}

// StandIn returns the LEXFS_DIR of a command that runs without a job. For simulated nodes that is a
// directory of links to the backing.
func StandIn(backing string, localNodes int) (dir string, remove func(), err error) {
	if localNodes == 0 {
		return resolve(forNode(backing, 0)), func() {}, nil
	}
	if dir, err = os.MkdirTemp("", "lexfs-"); err != nil {
		return "", nil, exit.Errorf(exit.Unable, "%w", err)
	}
	remove = func() { _ = os.RemoveAll(dir) } // it follows no link
	for node := range localNodes {
		if err := os.Symlink(resolve(forNode(backing, node)), filepath.Join(dir, strconv.Itoa(node))); err != nil {
			remove()
			return "", nil, exit.Errorf(exit.Unable, "%w", err)
		}
	}
	return dir, remove, nil
}
