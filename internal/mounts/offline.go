package mounts

import (
	"os"

	"github.com/rs/zerolog"

	"github.com/lexfs/lexfs/internal/exit"
	"github.com/lexfs/lexfs/internal/state"
)

// Clean is state.Clean for a directory that may still lie under a mount.
func Clean(dir, stateDir string, dryRun bool, log zerolog.Logger) (state.Sweep, error) {
	if mountpoint, ok := Containing(Resolve(dir)); ok {
		kept := state.Sweep{Removed: []string{}}
		if !Stale(mountpoint) {
			kept.Kept = []state.Kept{{Path: dir, Reason: "a running job is mounted over it; clean when that has ended, or from another machine"}}
			return kept, nil
		}
		if dryRun {
			kept.Removed, kept.Kept = []string{"the dead mount at " + mountpoint}, []state.Kept{{Path: dir, Reason: "it cannot be seen under that mount"}}
			return kept, nil
		}
	}
	if err := Uncover("the backing directory", dir, log); err != nil {
		return state.Sweep{}, err
	}
	if stateDir != "" {
		if err := isDir("the state directory", stateDir); err != nil {
			return state.Sweep{}, err
		}
		stateDir = Resolve(stateDir)
	}
	return state.Clean(Resolve(dir), stateDir, dryRun)
}

// PrepareCheck removes a dead daemon's mount from over a path that is to be checked, as a killed `lexfs run`
// leaves one over its backing directory. If only an empty mount point lay under it, that is an error, since
// it would pass for a directory with no damaged files.
func PrepareCheck(path string, log zerolog.Logger) error {
	mountpoint, ok := Containing(Resolve(path))
	if !ok || !Stale(mountpoint) {
		return nil
	}
	if err := ClearStale(mountpoint, log); err != nil {
		return err
	}
	if entries, err := os.ReadDir(mountpoint); err == nil && len(entries) == 0 {
		return exit.Errorf(exit.Unable, "%s was only the mount point of a dead job; check that job's backing directory", mountpoint)
	}
	return nil
}
