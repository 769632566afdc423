package preload

import (
	"slices"
	"strings"
)

// Environ returns env with what it takes for the ranks that a command starts to load library.
func Environ(env []string, library string) []string {
	// Last, so that a profiler or sanitizer of the user's keeps its place at the front.
	env = extend(slices.Clone(env), "LD_PRELOAD", ":", library)

	// srun, Hydra and PALS pass the whole environment on, but Open MPI over ssh passes only what is listed.
	// Version 5 reads only the public list. Version 4 refuses that list together with mpirun -x, so there it
	// is extended only where it is in use.
	const list = "OMPI_MCA_mca_base_env_list"
	delimiter := lookup(env, list+"_delimiter")
	if delimiter == "" {
		delimiter = ";"
	}
	switch {
	case strings.HasSuffix(library, openMPI5+".so"):
		return extend(env, list, ";", "LD_PRELOAD")
	case lookup(env, "SLURM_JOB_ID") != "":
		return env
	case lookup(env, list) != "":
		return extend(env, list, delimiter, "LD_PRELOAD")
	default:
		return extend(env, list+"_internal", ";", "LD_PRELOAD")
	}
}

func lookup(env []string, name string) string {
	for _, entry := range slices.Backward(env) {
		if value, ok := strings.CutPrefix(entry, name+"="); ok {
			return value
		}
	}
	return ""
}

// extend adds item to the list in a variable, unless it is there.
func extend(env []string, name, separator, item string) []string {
	list := lookup(env, name)
	if slices.Contains(strings.Split(list, separator), item) {
		return env
	}
	if list != "" {
		list += separator
	}
	env = slices.DeleteFunc(env, func(entry string) bool { return strings.HasPrefix(entry, name+"=") })
	return append(env, name+"="+list+item)
}
