package check

import (
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/bmatcuk/doublestar/v4"

	"github.com/lexfs/lexfs/internal/checkpoint/rules"
	"github.com/lexfs/lexfs/internal/exit"
	"github.com/lexfs/lexfs/internal/glob"
)

// Latest returns the newest good file that matches a glob, or with a final slash the newest good directory.
// It checks them newest first, logs those that it passes over, and returns the verdicts on the files too.
//
// The glob is relative to each directory in paths, or failing that to the working directory. Any file in
// paths is a candidate too, which is what a glob without quotes comes to. So is the copy that
// keep_previous has kept of a name that matches.
func Latest(pattern string, paths []string, o Options) (latest string, files []File, err error) {
	c, err := newChecker(o)
	if err != nil {
		return "", nil, err
	}
	candidates, err := expand(pattern, paths)
	if err != nil {
		return "", nil, err
	}
	if strings.HasSuffix(pattern, "/") {
		return c.latestDirectory(pattern, candidates)
	}
	kept, err := expand(pattern+rules.PreviousSuffix, paths)
	if err != nil {
		return "", nil, err
	}
	found, _, err := c.find(slices.Concat(candidates, kept))
	if err != nil {
		return "", nil, err
	}
	slices.SortFunc(found, newer)
	someHaveBytes := withBytes(found) > 0
	for _, f := range found {
		verdict, err := c.conclude(f, &meter{report: o.Progress, total: f.payload()})
		if err != nil {
			return "", files, err
		}
		if verdict.Status == "" {
			continue
		}
		if verdict.Status == Unverified && verdict.Bytes == 0 && someHaveBytes {
			verdict = verdict.judged(Incomplete, "it is empty, and other files that match are not")
		}
		if files = append(files, verdict); verdict.Status == Unverified {
			o.Log.Warn().Str("file", verdict.Path).Msg("the newest good file has no checksum, so it is unverified")
		}
		if verdict.Status.Good() {
			return verdict.Path, files, nil
		}
		o.Log.Warn().Str("file", verdict.Path).Str("status", string(verdict.Status)).Str("reason", verdict.Reason).Msg("passed over")
	}
	if len(files) == 0 {
		return "", nil, exit.Errorf(exit.Data, "no file matches %q", pattern)
	}
	return "", files, exit.Errorf(exit.Data, "none of the %d files that match %q can be trusted", len(files), pattern)
}

// withBytes counts the files that are not empty. A file is made before a job can record it, so a crash or a
// full disk may leave an empty one of which nothing is recorded.
func withBytes(found []finding) (n int) {
	for _, f := range found {
		if f.File.Bytes > 0 {
			n++
		}
	}
	return n
}

func expand(pattern string, paths []string) (candidates []string, err error) {
	options := []doublestar.GlobOption{doublestar.WithFailOnIOErrors()}
	wantDirs := strings.HasSuffix(pattern, "/")
	if !wantDirs {
		options = append(options, doublestar.WithFilesOnly())
	}
	if _, err := glob.Check(pattern); err != nil {
		return nil, exit.Errorf(exit.Usage, "--latest: %w", err)
	}
	inDirs := false
	for _, path := range paths {
		info, err := os.Stat(path)
		if err != nil {
			return nil, unreachable(err)
		}
		if !info.IsDir() {
			candidates = append(candidates, path)
		} else if filepath.IsLocal(pattern) {
			names, err := doublestar.Glob(os.DirFS(path), filepath.Clean(pattern), options...)
			if err != nil {
				return nil, unreachable(err)
			}
			for _, name := range names {
				candidates, inDirs = append(candidates, filepath.Join(path, name)), true
			}
		}
	}
	if !inDirs {
		names, err := doublestar.FilepathGlob(strings.TrimRight(pattern, "/"), options...)
		if err != nil {
			return nil, unreachable(err)
		}
		// A name in the working directory must not stand in for one that a directory lacks.
		if len(candidates) == 0 && len(paths) > 0 {
			names = slices.DeleteFunc(names, func(name string) bool { return !underAny(paths, name) })
		}
		candidates = append(candidates, names...)
	}
	slices.Sort(candidates)
	return slices.DeleteFunc(slices.Compact(candidates), func(name string) bool {
		if strings.HasPrefix(filepath.Base(name), hiddenPrefix) {
			return true
		}
		if !wantDirs {
			return false
		}
		info, err := os.Stat(name)
		return err != nil || !info.IsDir()
	}), nil
}

func underAny(dirs []string, name string) bool {
	name, _ = resolve(filepath.Dir(name))
	return slices.ContainsFunc(dirs, func(dir string) bool {
		dir, _ = resolve(dir)
		_, ok := within(dir, name)
		return ok
	})
}
