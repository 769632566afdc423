package mountctl

import (
	"os"

	"github.com/rs/zerolog"

	"github.com/lexfs/lexfs/internal/exit"
	"github.com/lexfs/lexfs/internal/site"
)

// Reveal removes a dead daemon's mount from over a path that is to be checked, as a killed `lexfs run`
// leaves one over its backing directory. A bare mount point is an error, lest it pass for a sound directory.
func Reveal(path string, log zerolog.Logger) error {
	mountpoint, ok := mountOf(resolve(path))
	if !ok || !site.Stale(mountpoint) {
		return nil
	}
	if err := clearStale(mountpoint, log); err != nil {
		return err
	}
	if entries, err := os.ReadDir(mountpoint); err == nil && len(entries) == 0 {
		return exit.Errorf(exit.Unable, "%s was only the mount point of a dead job; check that job's backing directory", mountpoint)
	}
	return nil
}
