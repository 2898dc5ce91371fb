# Made by `sdcli --completions bash`; do not edit.

_sdcli() {
    local current=$2 words='' endings='' devices='' path
    case $3 in
        --model|-m) words=demo endings='safetensors|ckpt|pt|pth|bin|gguf|json' ;;
        --diffusion-model) endings='safetensors|ckpt|pt|pth|bin|gguf|json' ;;
        --high-noise-diffusion-model) endings='safetensors|ckpt|pt|pth|bin|gguf|json' ;;
        --clip_l) endings='safetensors|ckpt|pt|pth|bin|gguf|json' ;;
        --clip_g) endings='safetensors|ckpt|pt|pth|bin|gguf|json' ;;
        --t5xxl) endings='safetensors|ckpt|pt|pth|bin|gguf|json' ;;
        --llm|--qwen2vl) endings='safetensors|ckpt|pt|pth|bin|gguf|json' ;;
        --llm_vision|--qwen2vl_vision) endings='safetensors|ckpt|pt|pth|bin|gguf|json' ;;
        --vae) endings='safetensors|ckpt|pt|pth|bin|gguf|json' ;;
        --taesd|--tae) endings='safetensors|ckpt|pt|pth|bin|gguf|json' ;;
        --control-net) endings='safetensors|ckpt|pt|pth|bin|gguf|json' ;;
        --ip-adapter) endings='safetensors|ckpt|pt|pth|bin|gguf|json' ;;
        --clip_vision) endings='safetensors|ckpt|pt|pth|bin|gguf|json' ;;
        --tokenizer) ;;
        --prediction) words='eps v x0 edm edm_v sd3_flow flux_flow sensenova_u1_flow' ;;
        --model-args) ;;
        --type) words='f32 f16 bf16 f8_e4m3 q8_0 q5_0 q5_1 q4_0 q4_1 q2_K q3_K q4_K q5_K q6_K orbit_w2a4 orbit_w2a8 orbit_w2a16 orbit_w3a4 orbit_w3a8 orbit_w3a16 orbit_w4a4 orbit_w4a8 orbit_w4a16 orbit_w8a4 orbit_w8a8 orbit_w8a16' ;;
        --tensor-type-rules) ;;
        --prompt|-p) ;;
        --negative-prompt|-n) ;;
        --prompt-file) endings=txt ;;
        --negative-prompt-file) endings=txt ;;
        --clip-skip) ;;
        --lora-model-dir) endings=/ ;;
        --embd-dir) endings=/ ;;
        --lora-apply-mode) words='auto merge forward immediately at_runtime' ;;
        --width|-W) ;;
        --height|-H) ;;
        --batch-count|-b) ;;
        --seed|-s) ;;
        --rng) words='cuda cpu' ;;
        --sampler-rng) words='cuda cpu' ;;
        --init-img|-i) endings='png|jpg|jpeg|webp' ;;
        --strength) ;;
        --mask) endings='png|jpg|jpeg|webp' ;;
        --mask-composite) words='on off' ;;
        --encoding-seed) ;;
        --ref-image|-r) endings='png|jpg|jpeg|webp' ;;
        --ref-image-args) ;;
        --control-image) endings='png|jpg|jpeg|webp' ;;
        --control-strength) ;;
        --control-mode) ;;
        --ip-adapter-image) endings='png|jpg|jpeg|webp' ;;
        --ip-adapter-strength) ;;
        --steps) ;;
        --sampling-method) words='euler euler_a heun dpm2 dpm++2s_a dpm++2m dpm++2mv2 ipndm ipndm_v lcm ddim_trailing tcd res_multistep res_2s er_sde euler_cfg_pp euler_a_cfg_pp euler_ge dpm++2m_sde dpm++2m_sde_bt lms' ;;
        --scheduler) words='discrete normal karras exponential sgm_uniform simple smoothstep kl_optimal lcm bong_tangent beta ays gits ltx2 logit_normal flux flux2 publisher' ;;
        --sigmas) ;;
        --cfg-scale) ;;
        --img-cfg-scale) ;;
        --guidance) ;;
        --eta) ;;
        --flow-shift) ;;
        --timestep-shift) ;;
        --slg-scale) ;;
        --skip-layers) ;;
        --skip-layer-start) ;;
        --skip-layer-end) ;;
        --extra-sample-args) ;;
        --hires-scale) ;;
        --hires-width) ;;
        --hires-height) ;;
        --hires-steps) ;;
        --hires-denoising-strength) ;;
        --hires-sigmas) ;;
        --upscale-model) endings='safetensors|ckpt|pt|pth|bin|gguf|json' ;;
        --upscale-repeats) ;;
        --upscale-tile-size) ;;
        --hires-upscaler) words='Latent Lanczos Nearest' ;;
        --hires-upscalers-dir) endings=/ ;;
        --hires-upscale-tile-size) ;;
        --video-frames) ;;
        --fps) ;;
        --end-img) endings='png|jpg|jpeg|webp' ;;
        --control-video) endings=/ ;;
        --vace-strength) ;;
        --moe-boundary) ;;
        --high-noise-steps) ;;
        --high-noise-sampling-method) words='euler euler_a heun dpm2 dpm++2s_a dpm++2m dpm++2mv2 ipndm ipndm_v lcm ddim_trailing tcd res_multistep res_2s er_sde euler_cfg_pp euler_a_cfg_pp euler_ge dpm++2m_sde dpm++2m_sde_bt lms auto' ;;
        --high-noise-cfg-scale) ;;
        --high-noise-eta) ;;
        --high-noise-slg-scale) ;;
        --high-noise-skip-layers) ;;
        --high-noise-skip-layer-start) ;;
        --high-noise-skip-layer-end) ;;
        --high-noise-extra-sample-args) ;;
        --cache-mode) words='none forecast teacache easycache ucache dbcache taylorseer cache-dit spectrum disabled' ;;
        --cache-option) ;;
        --scm-mask) ;;
        --scm-policy) words='dynamic static' ;;
        --preview) words='none proj tae vae' ;;
        --preview-path) endings='png|jpg|jpeg|webp' ;;
        --preview-interval) ;;
        --output|-o) endings='png|jpg|jpeg|webp' ;;
        --output-begin-idx) ;;
        --expect) endings='png|jpg|jpeg|webp' ;;
        --min-psnr) ;;
        --jobs) endings='txt|jsonl' ;;
        --image) endings='png|jpg|jpeg|webp' ;;
        --metadata-format) words='text json command' ;;
        --from-image) endings='png|jpg|jpeg|webp' ;;
        --model-dir) endings=/ ;;
        --backend) devices=1 ;;
        --params-backend) words=disk devices=1 ;;
        --split-mode) words='layer row' ;;
        --auto-fit) words='on off' ;;
        --max-vram) ;;
        --max-ram) ;;
        --threads|-t) ;;
        --assume-memory) ;;
        --dtype) words='auto f32 f16 bf16' ;;
        --linear-scale) ;;
        --attn-scale) ;;
        --vae-tile-size) ;;
        --vae-relative-tile-size) ;;
        --vae-tile-overlap) ;;
        --mode|-M) words='img_gen vid_gen upscale convert metadata inspect' ;;
        --preset) endings=toml ;;
        --log-level) words='debug verbose info warn error' ;;
        --completions) words='bash zsh fish' ;;
        --high-noise-guidance) ;;
        --high-noise-img-cfg-scale) ;;
        *) words='--model -m --diffusion-model --high-noise-diffusion-model --clip_l --clip_g --t5xxl --llm --qwen2vl --llm_vision --qwen2vl_vision --vae --taesd --tae --taesd-preview-only --control-net --ip-adapter --clip_vision --circular --circularx --circulary --tokenizer --prediction --model-args --type --tensor-type-rules --prompt -p --negative-prompt -n --prompt-file --negative-prompt-file --clip-skip --lora-model-dir --embd-dir --lora-partial --lora-apply-mode --width -W --height -H --batch-count -b --seed -s --rng --sampler-rng --init-img -i --strength --mask --mask-composite --encoding-seed --ref-image -r --ref-image-args --increase-ref-index --disable-auto-resize-ref-image --control-image --control-strength --control-mode --canny --ip-adapter-image --ip-adapter-strength --steps --sampling-method --scheduler --sigmas --cfg-scale --img-cfg-scale --guidance --eta --flow-shift --timestep-shift --slg-scale --skip-layers --skip-layer-start --skip-layer-end --extra-sample-args --hires --hires-scale --hires-width --hires-height --hires-steps --hires-denoising-strength --hires-sigmas --upscale-model --upscale-repeats --upscale-tile-size --hires-upscaler --hires-upscalers-dir --hires-upscale-tile-size --video-frames --fps --end-img --control-video --vace-strength --moe-boundary --high-noise-steps --high-noise-sampling-method --high-noise-cfg-scale --high-noise-eta --high-noise-slg-scale --high-noise-skip-layers --high-noise-skip-layer-start --high-noise-skip-layer-end --high-noise-extra-sample-args --fast --cache-mode --cache-option --scm-mask --scm-policy --preview --preview-path --preview-interval --preview-noisy --output -o --output-begin-idx --overwrite-input --disable-image-metadata --expect --min-psnr --jobs --resume --image --metadata-format --metadata-raw --metadata-brief --metadata-all --from-image --model-dir --backend --params-backend --split-mode --auto-fit --max-vram --max-ram --offload-to-cpu --clip-on-cpu --vae-on-cpu --control-net-cpu --disable-prefetch --disable-segmented-compute --threads -t --dry-run --assume-memory --list-devices --dtype --linear-scale --attn-scale --vae-tiling --vae-tile-size --vae-relative-tile-size --vae-tile-overlap --convert-name --mode -M --preset --json --verbose -v --log-level --color --completions --version --fa --diffusion-fa --diffusion-conv-direct --vae-conv-direct --mmap --eager-load --stream-layers --temporal-tiling --high-noise-guidance --high-noise-img-cfg-scale --force-sdxl-vae-conv-scale --help' ;;
    esac
    [[ -z $devices ]] || words+=" $(command "$1" --list-devices 2>/dev/null | cut -f1)"
    COMPREPLY=($(compgen -W "$words" -- "$current"))
    [[ -n $endings ]] || return 0
    compopt -o filenames 2>/dev/null
    while IFS= read -r path; do
        [[ -d ${path/#\~/$HOME} || $path =~ \.($endings)$ ]] && COMPREPLY+=("$path")
    done < <(compgen -f -- "$current")
    return 0
}
complete -F _sdcli sdcli sd-cli
