# With normalize-ckpt on the PATH: make -j4 -C samples/pipeline
NORMALIZE_CKPT ?= normalize-ckpt
SRC = ../models
OUT = ../../served/make
TP = 2

all: convert $(OUT)/tiny-llama.tar

include $(shell $(NORMALIZE_CKPT) --make-fragment)

# SHA256SUMS gets a new time only when its folder is written again, so later steps can hang on it.
$(OUT)/tiny-llama/SHA256SUMS: convert/tiny-llama ;

$(OUT)/tiny-llama.tar: $(OUT)/tiny-llama/SHA256SUMS
	tar -C $(OUT) -cf $@.part tiny-llama && mv $@.part $@
