package bench

import (
	"errors"
	"os"
	"path/filepath"
	"strconv"

	"github.com/lexfs/lexfs/bench/internal/throttle"
	"github.com/lexfs/lexfs/internal/benchmark/cluster"
	"github.com/lexfs/lexfs/internal/exit"
)

// capLinks gives each simulated node a mount of the scratch directory with a limited rate. In the
// directory that it returns, each mount is named by its node's index.
func capLinks(cl *cluster.Cluster, bytesPerSecond int64) (dir string, remove func(), err error) {
	if dir, err = os.MkdirTemp("", "lexfs-links-"); err != nil {
		return "", nil, exit.Errorf(exit.Unable, "%w", err)
	}
	var unmounts []func() error
	remove = func() {
		var err error
		for node, unmount := range unmounts {
			// Remove never descends, in case the directory is still a mount.
			err = errors.Join(err, unmount(), os.Remove(filepath.Join(dir, strconv.Itoa(node))))
		}
		if err = errors.Join(err, os.Remove(dir)); err != nil {
			cl.Plan.Log.Warn().Msgf("cannot remove the mounts of --backing-rate: %v", err)
		}
	}
	for node := range cl.Nodes {
		mountpoint := filepath.Join(dir, strconv.Itoa(node))
		var unmount func() error
		if err = os.Mkdir(mountpoint, 0o700); err == nil {
			unmount, err = throttle.Mount(cl.Path(node, ""), mountpoint, bytesPerSecond)
		}
		if err != nil {
			_ = os.Remove(mountpoint) // it may not have been made
			remove()
			return "", nil, exit.Errorf(exit.Unable, "--backing-rate needs a FUSE mount for each node: %w", err)
		}
		unmounts = append(unmounts, unmount)
	}
	return dir, remove, nil
}
