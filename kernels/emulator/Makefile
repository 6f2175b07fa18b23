# Builds libcuda.so in the current folder, from the copy of kernels/ that tools/emulated-gpu keeps there.
MODULES := $(shell cat modules.txt)
OBJECTS := $(MODULES:%=%.o) driver.o scheduler.o tensor_core.o

# Fibers switch stacks, which shadow stacks forbid. Kernels pun types, as CUDA allows.
FLAGS := -std=c++20 -O2 -march=x86-64-v3 -fPIC -fvisibility=hidden -fcf-protection=none -fno-strict-aliasing \
	-Wall -Wno-unknown-pragmas -Wno-unused-function -Iemulator -Icuda -MMD -MP
SANITIZE := -fsanitize=alignment,bounds,shift-exponent,signed-integer-overflow,integer-divide-by-zero \
	-fno-sanitize-recover=all

libcuda.so: $(OBJECTS)
	$(CXX) -shared $(SANITIZE) -Wl,-z,nodelete -o $@.new $^
	mv $@.new $@

$(MODULES:%=%.o): %.o: emulator/module.cpp emulator/Makefile
	$(CXX) $(FLAGS) $(SANITIZE) -DMODULE='"$*"' -DSOURCE='"$(basename $*).cu"' -DT=$(subst .,,$(suffix $*)) -c $< -o $@

%.o: emulator/%.cpp emulator/Makefile
	$(CXX) $(FLAGS) -O3 -c $< -o $@

-include $(OBJECTS:.o=.d)
